# shellcheck shell=sh disable=SC2154
# The body of gpuclaim-prolog and gpuclaim-epilog, which set $hook and $self.
#
# Under Grid Engine this runs as root with the submitter's variables, folder and limits, and any
# status but 0, 99 or 100 puts the queue in error. Hence the launchers' first line: a bad OPTIND
# stops dash before it reads a script, and -p keeps bash from importing functions and options.
unset CDPATH FUNCNEST TMOUT
IFS=' '
export LC_ALL=C
trap '' HUP INT PIPE TERM USR1 USR2 XCPU XFSZ
umask 022

# Under qrsh, all three are closed.
exec </dev/null
[ -e /proc/self/fd/1 ] || exec >/dev/null
[ -e /proc/self/fd/2 ] || exec 2>/dev/null

case $self in
/*) python=${self%/*}/python3 ;;
*) python=$(pwd -P)/${self%/*}/python3 ;;
esac
cd / || :

# The job's limits are not meant for its hooks. Only root may raise a hard one.
limited=
for limit in -v -d -f -t -m; do
    # shellcheck disable=SC3045
    ulimit "$limit" unlimited 2>/dev/null ||
        { ulimit -S "$limit" "$(ulimit -H "$limit")"; limited=yes; }
done

# The nearest daemon among the ancestors tells the scheduler. Any variable could be forged.
scheduler=
daemon=$PPID
while [ -z "$scheduler" ] && read -r stat 2>/dev/null <"/proc/$daemon/stat"; do
    case $stat in
    "$daemon (sge_shepherd) "*) scheduler=sge ;;
    "$daemon (slurmd) "* | "$daemon (slurmstepd) "*) scheduler=slurm ;;
    *)
        stat=${stat##*) ? }
        daemon=${stat%% *}
        ;;
    esac
done

# A requeued job keeps its id, and must not meet the verdict on its last run.
[ "$scheduler" != slurm ] || rm -f "/run/gpuclaim/jobs/slurm-$SLURM_JOB_ID"

cramped() {
    # shellcheck disable=SC3045
    kib=$(ulimit "$1")
    [ "$kib" != unlimited ] && [ "$kib" -lt 65536 ]
}

if [ -z "$scheduler" ]; then
    cause="no scheduler started it, or /proc hides the daemon from its user"
elif [ -n "$limited" ] && { cramped -v || cramped -d; }; then
    # Short of memory, Python can spin for good before it runs a line of ours.
    cause="the job's h_vmem or h_data is under 64M, too little for the hooks; ask for more"
else
    # Once Python is up, it ignores this signal and keeps the configured deadline.
    timeout --foreground --preserve-status --signal VTALRM 15 \
        env -i PATH="$PATH" "$python" -I -m gpuclaim.lifecycle "$hook" "$scheduler" "$daemon"
    status=$?
    case $hook.$status in
    *.90) exit 0 ;;
    prolog.99 | prolog.100) exit "$status" ;;
    *.142 | *.154) cause="it ran past its deadline" ;;
    *) cause="$python ended with status $status; check that it runs, or reinstall gpuclaim" ;;
    esac
fi

echo "gpuclaim: the $hook failed: $cause" >&2
umask 027
echo "$(date +%Y-%m-%dT%H:%M:%S%z) ${scheduler:-?} daemon=$daemon the $hook failed: $cause" \
    2>/dev/null >>/var/log/gpuclaim.log || logger -t gpuclaim "the $hook failed: $cause"
# Under Slurm any other status drains the node. With no daemon left to ask, go by its variable.
case $hook.${scheduler:-${SLURM_SCRIPT_CONTEXT:+slurm}} in
epilog.* | *.slurm) exit 0 ;;
*) exit 100 ;;
esac
