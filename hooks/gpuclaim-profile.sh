# shellcheck shell=sh
# For /etc/profile.d on Grid Engine nodes. qlogin and a bare qrsh start their shell
# without the job's variables, but with its group id, under which the prolog has filed them.
if [ -z "${GPUCLAIM_UUIDS+set}" ]; then
    for _gpuclaim_group in $(id -G); do
        [ -r "/run/gpuclaim/jobs/sge-group-$_gpuclaim_group" ] || continue
        {
            # It starts with the shepherd's pid: a job that ended badly leaves its file behind.
            read -r _gpuclaim_line
            [ -d "/proc/${_gpuclaim_line%% *}" ] || [ ! -d /proc/1 ] || continue
            while read -r _gpuclaim_line; do
                export "${_gpuclaim_line?}"
            done
        } <"/run/gpuclaim/jobs/sge-group-$_gpuclaim_group"
    done
    unset _gpuclaim_group _gpuclaim_line
fi
