# What gpuclaim-profile.sh does, for csh and tcsh.
if (! $?GPUCLAIM_UUIDS) then
    set _gpuclaim_file = ""
    foreach _gpuclaim_word (`id -G`)
        set _gpuclaim_word = /run/gpuclaim/jobs/sge-group-$_gpuclaim_word
        if (-r $_gpuclaim_word) then
            if (-d /proc/`sed 's/ .*//;q' $_gpuclaim_word` || ! -d /proc/1) then
                set _gpuclaim_file = $_gpuclaim_word
            endif
        endif
    end
    set _gpuclaim_word = "`sed -n 's|.*/gpuclaim-sge-|GPUCLAIM_CLAIM=sge-|p' /proc/self/cgroup`"
    if ("$_gpuclaim_file" == "" && "$_gpuclaim_word" != "") then
        set _gpuclaim_file = "`grep -rlsxF --include='sge-group-*' $_gpuclaim_word /run/gpuclaim/jobs | sed q`"
    endif
    if ("$_gpuclaim_file" != "") then
        eval `sed '1d; s/^/setenv /; s/=/ /; s/$/;/' $_gpuclaim_file`
    endif
    unset _gpuclaim_word _gpuclaim_file
endif
