# shellcheck shell=sh
# For /etc/profile.d on Grid Engine nodes. qlogin and a bare qrsh start their shell
# without the job's variables, but with its group id, under which the prolog has filed them.
# An ssh login that has joined a job has only its cgroup, which is named after the job's claim.
if [ -z "${GPUCLAIM_UUIDS+set}" ]; then
    _gpuclaim_file=
    for _gpuclaim_word in $(id -G); do
        _gpuclaim_word=/run/gpuclaim/jobs/sge-group-$_gpuclaim_word
        [ -r "$_gpuclaim_word" ] || continue
        # It starts with the shepherd's pid: a job that ended badly leaves its file behind.
        read -r _gpuclaim_line <"$_gpuclaim_word"
        [ ! -d "/proc/${_gpuclaim_line%% *}" ] && [ -d /proc/1 ] || _gpuclaim_file=$_gpuclaim_word
    done
    _gpuclaim_word=$(sed -n 's|.*/gpuclaim-sge-|GPUCLAIM_CLAIM=sge-|p' /proc/self/cgroup)
    [ -n "$_gpuclaim_file" ] || [ -z "$_gpuclaim_word" ] ||
        _gpuclaim_file=$(grep -rlsxF --include='sge-group-*' "$_gpuclaim_word" /run/gpuclaim/jobs | sed q)
    if [ -r "$_gpuclaim_file" ]; then
        {
            read -r _gpuclaim_line
            while read -r _gpuclaim_line; do
                export "${_gpuclaim_line?}"
            done
        } <"$_gpuclaim_file"
    fi
    unset _gpuclaim_file _gpuclaim_word _gpuclaim_line
fi
