# shellcheck shell=sh disable=SC2154,SC2034
# What gpuclaim-hook.sh does when Python gave no answer: it puts the job off if it may, and says why.

# setting KEY: prints the start of that key's value in the configuration.
setting() {
    tr -d '\000' 2>/dev/null </etc/gpuclaim/config.toml | tr '\r' '\n' |
        sed -n "s/^[^#=]*$1[^#=]*=[^#[:alnum:]]*\([[:alnum:]_]*\).*/\1/p" | head -n 1
}

# Slurm tells whether a job has GPUs, unless gpuclaim was to choose them.
may_need_gpus() {
    [ "$scheduler" != slurm ] || [ -n "${SLURM_JOB_GPUS-}" ] || [ -n "$(setting slurm_gres)" ] ||
        [ -e /run/gpuclaim/slurm-linear ]
}

# Adds a line to the job's file of rounds. It fails if this round is the last, or was not counted.
count_round() {
    job=${SLURM_JOB_ID-}
    if [ "$scheduler" = sge ]; then
        job=$(readlink "/proc/$daemon/cwd") || return
        job=${job##*/}
    fi
    rounds=/run/gpuclaim/rounds/$scheduler-$job
    mkdir -p "${rounds%/*}" && echo >>"$rounds" && round=$(wc -l <"$rounds") || return
    most=$(setting max_rounds)
    case $most in '' | *[!0-9]*) most=10 ;; esac
    cause="$cause (round $round of $most)"
    [ "$round" -lt "$most" ] || ! rm -f "$rounds"
}

# Only batch jobs can be requeued. The verdict keeps the job from starting meanwhile.
requeue_slurm_job() {
    program=$(readlink "/proc/$daemon/exe")
    PATH=${program%/*/*}/bin:/usr/local/bin:$PATH
    # An array's last task has the id of the whole array, so a task has to go by its name.
    name=$(timeout 3 squeue -ah --jobs="$job" --format='%A %T %i' |
        sed -n "/ PENDING /d; s/^$job [^ ]* //p")
    case $name in '') return 1 ;; *_*) ;; *) name=$job ;; esac
    verdict=/run/gpuclaim/jobs/slurm-$job
    mkdir -p "${verdict%/*}" && printf 'refused\nprint gpuclaim: %s\n' "$cause" >"$verdict"
    expiry=$(timeout 3 scontrol show config | sed -n 's/.*cred_expire=\([0-9]*\).*/\1/p')
    timeout 3 scontrol requeue "$name" || ! rm -f "$verdict" || return
    # SlurmConf.requeue_delay explains this.
    timeout 3 scontrol update "JobId=$name" "StartTime=now+$((${expiry:-120} + 10))" || :
}

# gpuclaim/schedulers/sge/other_hosts.py explains why the status is not enough for a parallel job.
requeue_sge_job() {
    result=99
    [ "$(wc -l 2>/dev/null <"/proc/$daemon/cwd/pe_hostfile")" -gt 1 ] 2>/dev/null || return 0
    program=$(readlink "/proc/$daemon/exe")
    # The shepherd has execd's own variables. The launcher's are the submitter's.
    grep -zE '^(SGE_ROOT|SGE_CELL|SGE_QMASTER_PORT|LD_LIBRARY_PATH)=' "/proc/$daemon/environ" |
        { cat && printf '%s\0' "${program%/*}/qmod" -f -rj "$job"; } |
        timeout 5 xargs -0 env -i >/dev/null 2>&1 || :
}

put_off() {
    count_round || return
    "requeue_${scheduler}_job" || return
    cause="$cause. The job goes back to the queue."
}

report() {
    echo "gpuclaim: the $hook failed: $cause" >&2
    # `qstat -j` shows the first line of this file.
    [ "$hook.$scheduler.$result" != prolog.sge.100 ] ||
        echo "gpuclaim: the $hook failed: $cause" 2>/dev/null >>"/proc/$daemon/cwd/error"
    umask 027
    echo "$(date +%Y-%m-%dT%H:%M:%S%z) ${scheduler:-?} daemon=$daemon the $hook failed: $cause" \
        2>/dev/null >>/var/log/gpuclaim.log || logger -t gpuclaim "the $hook failed: $cause"
}
