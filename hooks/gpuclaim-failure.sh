# shellcheck shell=sh disable=SC2154,SC2034
# What gpuclaim-hook.sh does when Python gave no answer. A job without GPUs starts all the same.
# Any other is requeued if that may help, and is told why.

# setting KEY: prints nothing for a default, and "unknown" if Python has yet to read the
# configuration as it is now. gpuclaim/lifecycle/shell_settings.py writes the file.
setting() {
    settings=/var/lib/gpuclaim/settings.$host config=/etc/gpuclaim/config.toml
    [ -e "$config" ] || return 0
    # shellcheck disable=SC3013
    if [ ! -r "$settings" ] || [ "$config" -nt "$settings" ] || [ "$config" -ot "$settings" ]; then
        echo unknown
    else
        sed -n "s/^$1=//p" "$settings"
    fi
}

# deny_gpus jobs|logins PID: moves the process to a cgroup without GPUs, if the site wants that and
# there is one. gpuclaim/lifecycle/confining.py makes it.
deny_gpus() {
    cgroup=/var/lib/gpuclaim/no-gpu.$host
    [ "$(setting "unconfined_$1")" != True ] && echo "$2" 2>/dev/null >"$cgroup/cgroup.procs"
}

# Slurm tells whether a job has GPUs, unless gpuclaim was to choose them.
start_slurm_job() {
    [ -z "${SLURM_JOB_GPUS-}$(setting slurm_gres)" ] && [ ! -e /run/gpuclaim/slurm-linear ]
}

# Whether execd's file of the job shows that it requests no GPU, slice or share.
# gpuclaim/schedulers/sge/spooled_job.py describes that file. Its NULs are spaces here.
requests_no_gpu() {
    job=$(readlink "$spool") && job=${job##*/} || return
    file=$(printf '%010d' "${job%.*}" | sed -E 's,(..)(....),\1/\2/,').${job#*.}
    names=$(setting gpu_resources)
    tr '\0\n' '  ' 2>/dev/null <"$spool/../../jobs/$file" | sed -nE "
        # Only the layout of Son of Grid Engine is known.
        /^ {4}\x10\x02 {5}. {3}U/!q
        # The granted queues follow, with their capacities.
        s/ \x02'\^.*//
        # A request has 15 fields, and begins with its name, its type and its amount.
        /\x0f..(${names:-gpu}|gpu_share|gpu_[0-9][^ ]*) {5}.([^0]|0[^ ])/!=" | grep -q .
}

# Hides the GPUs in each place where the prolog would have: from the job, its tasks and its login.
start_sge_job() {
    [ -z "$(setting confine)$(setting complex_default)" ] && requests_no_gpu || return
    variables=$(for prefix in '' APPTAINERENV_ SINGULARITYENV_; do
        printf '%s\n' "${prefix}CUDA_VISIBLE_DEVICES=" "${prefix}GPUCLAIM_UUIDS=" "${prefix}GPUCLAIM_CLAIM="
    done)
    read -r boot </proc/sys/kernel/random/boot_id
    deny_gpus jobs "$daemon" || cgroup=
    echo "$variables" >>"$spool/environment" && printf '\n%s\n\n\n' "$cgroup" >"$spool/gpuclaim.$boot.limits" &&
        echo "$variables" >"$spool/gpuclaim.$boot" || return
    group=$(sed -n '/^add_grp_id=/{s/.*=//p;q}' "$spool/config")
    mkdir -p /run/gpuclaim/jobs &&
        printf '%s\n' "$daemon $job" "$variables" >"/run/gpuclaim/jobs/sge-group-$group"
    result=0
}

can_start_without_python() {
    [ -n "$scheduler" ] && "start_${scheduler}_job" 2>/dev/null || return
    log "the prolog failed, and the job starts since it needs no GPU: $cause"
}

# Adds a byte to the job's file of attempts, as gpuclaim/lifecycle/attempts.py does.
# It fails if this attempt is the last, or was not counted.
count_attempt() {
    job=${SLURM_JOB_ID-}
    if [ "$scheduler" = sge ]; then
        job=$(readlink "$spool") || return
        job=${job##*/}
    fi
    attempts=/run/gpuclaim/rounds/$scheduler-$job
    mkdir -p "${attempts%/*}" && echo >>"$attempts" && attempt=$(wc -c <"$attempts") || return
    most=$(setting max_rounds)
    case $most in '' | *[!0-9]*) most=10 ;; esac
    cause="$cause (attempt $attempt of $most)"
    [ "$attempt" -lt "$most" ] || ! rm -f "$attempts"
}

# Keeps a Slurm job's tasks from starting, and tells them why.
write_failure() {
    status_file=/run/gpuclaim/jobs/slurm-$SLURM_JOB_ID
    mkdir -p "${status_file%/*}" && printf 'refused\nprint gpuclaim: %s\n' "$1" >"$status_file"
}

# Only batch jobs can be requeued. The job must not start meanwhile.
requeue_slurm_job() {
    program=$(readlink "/proc/$daemon/exe")
    PATH=${program%/*/*}/bin:/usr/local/bin:$PATH
    # An array's last task has the id of the whole array, so a task has to go by its name.
    name=$(timeout 3 squeue -ah --jobs="$job" --format='%A %T %i' |
        sed -n "/ PENDING /d; s/^$job [^ ]* //p")
    case $name in '') return 1 ;; *_*) ;; *) name=$job ;; esac
    write_failure "$cause"
    expiry=$(timeout 3 scontrol show config | sed -n 's/.*cred_expire=\([0-9]*\).*/\1/p')
    timeout 3 scontrol requeue "$name" || ! rm -f "$status_file" || return
    # SlurmConf.requeue_delay explains this.
    timeout 3 scontrol update "JobId=$name" "StartTime=now+$((${expiry:-120} + 10))" || :
}

# sge PROGRAM ARG...: the shepherd has execd's own variables. The hook script's are the submitter's.
sge() {
    program=$(readlink "/proc/$daemon/exe") && program=${program%/*}/$1 && shift
    grep -zE '^(SGE_ROOT|SGE_CELL|SGE_QMASTER_PORT|LD_LIBRARY_PATH)=' "/proc/$daemon/environ" |
        { cat && printf '%s\0' "$program" "$@"; } | timeout 3 xargs -0 env -i 2>/dev/null
}

# It does what SgeAdapter.requeue does. gpuclaim/schedulers/sge/qmaster.py explains the pause and the pattern.
requeue_sge_job() {
    result=99
    ! grep -qax RESTARTED=0 "$spool/environment" ||
        sge qalter -ac "gpuclaim_never_ran.${job#*.}=yes" "${job%.*}" >/dev/null
    [ "$(wc -l 2>/dev/null <"$spool/pe_hostfile")" -gt 1 ] 2>/dev/null || return 0
    sge qalter -a "$(date -d '20 seconds' +%Y%m%d%H%M.%S)" "${job%.*}" >/dev/null || :
    request=$(sge qstat -j "${job%.*}" | sed -n 's/^parallel environment: *\([^][*? ]\)\([^][*? ]*\) range: /[\1]\2 /p')
    [ -z "$request" ] || sge qalter -pe "${request% *}" "${request#* }" "${job%.*}" >/dev/null ||
        sge qmod -f -rj "$job" >/dev/null || :
}

requeue() {
    count_attempt || return
    "requeue_${scheduler}_job" || return
    cause="$cause. The job goes back to the queue."
}

report() {
    echo "gpuclaim: the $hook failed: $cause" >&2
    # `qstat -j` shows the first line of this file.
    [ "$hook.$scheduler.$result" != prolog.sge.100 ] ||
        echo "gpuclaim: the $hook failed: $cause" 2>/dev/null >>"$spool/error"
    # A job whose GPUs Slurm has chosen can start without a claim.
    [ "$hook.$scheduler.${SLURM_JOB_GPUS-}" != prolog.slurm. ] || write_failure "the prolog failed: $cause"
    log "the $hook failed: $cause"
}

log() {
    umask 027
    echo "$(date +%Y-%m-%dT%H:%M:%S%z) ${scheduler:-?} daemon=$daemon $1" \
        2>/dev/null >>/var/log/gpuclaim.log || logger -t gpuclaim "$1"
}
