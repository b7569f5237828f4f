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
    if ($?_gpuclaim_confined) then
        if (`grep -c /gpuclaim-sge- /proc/self/cgroup` == 0) then
            setenv CUDA_VISIBLE_DEVICES "$GPUCLAIM_UUIDS"
        endif
        unsetenv _gpuclaim_confined
    endif
    unset _gpuclaim_group _gpuclaim_file
endif
