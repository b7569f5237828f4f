# What gpuclaim-profile.sh does, for csh and tcsh.
if (! $?GPUCLAIM_UUIDS) then
    foreach _gpuclaim_group (`id -G`)
        set _gpuclaim_file = /run/gpuclaim/jobs/sge-group-$_gpuclaim_group
        if (-r $_gpuclaim_file) then
            if (-d /proc/`sed 's/ .*//;q' $_gpuclaim_file` || ! -d /proc/1) then
                eval `sed '1d; s/^/setenv /; s/=/ /; s/$/;/' $_gpuclaim_file`
            endif
        endif
    end
    unset _gpuclaim_group _gpuclaim_file
endif
