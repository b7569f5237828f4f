# shellcheck shell=sh disable=SC2154,SC2034
# The body of gpuclaim-prolog and gpuclaim-epilog, which set $hook and $self. The prolog exits with
# $result, and the epilog with 0.
#
# Under Grid Engine this runs as root with the submitter's variables, folder and limits, and any
# status but 0, 99 or 100 puts the queue in error. Hence the hook scripts' first line: a bad OPTIND
# stops dash before it reads a script, and -p keeps bash from importing functions and options.
unset CDPATH FUNCNEST TMOUT
IFS=' '
export LC_ALL=C
trap '' HUP INT PIPE QUIT TERM USR1 USR2 XCPU XFSZ
umask 022

# Under qrsh, all three are closed.
exec </dev/null
[ -e /proc/self/fd/1 ] || exec >/dev/null
[ -e /proc/self/fd/2 ] || exec 2>/dev/null

case $self in
/*) folder=${self%/*} ;;
*) folder=$PWD/${self%/*} ;;
esac
cd / || :

# The copies in /etc/gpuclaim/hooks outlast an upgrade. A file there names the environment's bin.
bin=$folder
is_copy=
if [ -r "$folder/gpuclaim-environment" ]; then
    read -r bin <"$folder/gpuclaim-environment"
    is_copy=yes
fi

# The nearest daemon among the ancestors tells the scheduler. Any variable could be forged.
scheduler=
daemon=$PPID
family=
while [ -z "$scheduler" ] && read -r stat 2>/dev/null <"/proc/$daemon/stat"; do
    family="$family $daemon"
    case $stat in
    "$daemon (sge_shepherd) "*) scheduler=sge ;;
    "$daemon (slurmd) "* | "$daemon (slurmstepd) "*) scheduler=slurm ;;
    *)
        stat=${stat##*) ? }
        daemon=${stat%% *}
        ;;
    esac
done

[ "$scheduler" != sge ] || result=100
read -r host </proc/sys/kernel/hostname

fault=
if [ "$hook.$scheduler" = prolog.sge ]; then
    spool=/proc/$daemon/cwd
    # A site's own prolog may have run this one already.
    admitted=$spool/gpuclaim.admitted.$daemon
    [ ! -e "$admitted" ] || { result=0 && exit; }
    trap '[ "$result" != 0 ] || true 2>/dev/null >"$admitted"; exit "$result"' EXIT
    read -r fault 2>/dev/null <"$spool/gpuclaim.fault"
fi

# A requeued job keeps its id, and must not meet the status file of its last run.
[ "$scheduler" != slurm ] || rm -f "/run/gpuclaim/jobs/slurm-$SLURM_JOB_ID" \
    "/var/lib/gpuclaim/slurm.$host"/*".slurm-$SLURM_JOB_ID"

# Whether the ledger or its copy has a file that may be this job's.
has_claim() {
    if [ "$scheduler" = sge ]; then id="sge-*-$daemon-*"; else id="slurm-$SLURM_JOB_ID-*"; fi
    # shellcheck disable=SC2231
    for file in /run/gpuclaim/claims/*@$id "/var/lib/gpuclaim/claims.$host"/*@$id; do
        [ ! -e "$file" ] || return 0
    done
    return 1
}

has_cgroup() {
    while read -r line; do
        case $line in */gpuclaim-sge-*) name=${line##*/gpuclaim-} && return 0 ;; esac
    done 2>/dev/null <"/proc/$daemon/cgroup"
    return 1
}

# Removes the job's cgroup, unless the job has left a process there.
# gpuclaim/claims/confined_jobs.py writes the record.
remove_cgroup() {
    record=/var/lib/gpuclaim/cgroups.$host/$name
    read -r line <"$record" || return
    cgroup=${line#*'"cgroup": "'}
    cgroup=${cgroup%%'"'*}
    while read -r pid; do
        case "$family $$ " in *" $pid "*) ;; *) return 1 ;; esac
    done <"$cgroup/cgroup.procs" || return
    # A move takes the kernel some 10 ms, so this goes on in the background. 0 is this subshell.
    {
        for pid in 0 $$ $family; do echo "$pid" >"${cgroup%/*}/cgroup.procs"; done
        rmdir "$cgroup" && rm -f "$record"
    } >/dev/null &
    # But the site's own epilog must start outside.
    read -r line <"/proc/$PPID/cmdline"
    case $line in *gpuclaim-chain*) wait ;; esac
}

# Most jobs have no GPU, and their epilog has little to remove. That needs no Python.
if [ "$hook" = epilog ] && [ -n "$scheduler" ] && ! has_claim &&
    { ! has_cgroup || remove_cgroup 2>/dev/null; }; then
    for file in /run/gpuclaim/jobs/sge-group-*; do
        read -r shepherd _ 2>/dev/null <"$file" && [ "$shepherd" = "$daemon" ] && rm -f "$file"
    done
    exit
fi

# The job's limits are not meant for its hooks. Only root may raise a hard one.
limited=
for limit in -v -d -f -t -m; do
    # shellcheck disable=SC3045
    ulimit "$limit" unlimited 2>/dev/null ||
        { ulimit -S "$limit" "$(ulimit -H "$limit")"; limited=yes; }
done

cramped() {
    # shellcheck disable=SC3045
    kib=$(ulimit "$1")
    [ "$kib" != unlimited ] && [ "$kib" -lt 65536 ]
}

# Exits with Python's answer, or else sets $cause. It fails if another try may do better.
try_python() {
    if [ -n "$is_copy" ] && [ ! -s "$bin/gpuclaim" ]; then
        cause="gpuclaim is missing from $bin; if no upgrade is under way, reinstall it"
        return 1
    fi
    # Once Python is up, it ignores this signal and keeps the configured deadline.
    timeout --foreground --preserve-status --signal VTALRM 15 \
        env -i PATH="$PATH" "$bin/python3" -I -m gpuclaim.lifecycle "$hook" "$scheduler" "$daemon"
    status=$?
    case $hook.$status in
    *.90) result=0 && exit ;;
    prolog.99 | prolog.100) result=$status && exit ;;
    *.142 | *.154) cause="it ran past its deadline" && return 0 ;;
    esac
    cause="$bin/python3 ended with status $status; check that it runs, or reinstall gpuclaim"
    tries=$((tries - 2))
    return 1
}

may_pass=
tries=8
if [ -z "$scheduler" ]; then
    cause="no scheduler started it, or /proc hides the daemon from its user"
elif [ -n "$fault" ]; then
    cause=$fault
elif [ -n "$limited" ] && { cramped -v || cramped -d; }; then
    # Short of memory, Python can spin for good before it runs a line of ours.
    cause="the job's h_vmem or h_data is under 64M, too little for the hooks; ask for more"
else
    try_python || may_pass=$is_copy
fi

# shellcheck source=hooks/gpuclaim-failure.sh
. "$folder/gpuclaim-failure.sh"
if [ "$hook" = prolog ] && [ -z "$fault" ] && can_start_without_python; then
    exit
elif [ -n "$may_pass" ]; then
    # An upgrade takes only a few seconds.
    while tries=$((tries - 1)) && [ "$tries" -gt 0 ] && sleep 1; do
        ! try_python || break
    done
    [ "$hook" = epilog ] || requeue
fi
report
