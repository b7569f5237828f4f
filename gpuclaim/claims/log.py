"""The admin's log: one line for each decision."""

import time

from gpuclaim.base import files
from gpuclaim.base.text import comma_list, printable
from gpuclaim.claims import shares
from gpuclaim.claims.ledger import FOUND_DEAD, RELEASED, TAKEN_BACK, ClaimEnd
from gpuclaim.claims.record import JobClaim

PATH = "/var/log/gpuclaim.log"
_MAX_HOLDER_LOG = 500
_EVENTS = {
    RELEASED: "released",
    FOUND_DEAD: "dropped the claim of a job that has gone:",
    TAKEN_BACK: "took back",
}


def write(job: JobClaim, event: str) -> None:
    write_line(f"{job.scheduler} job={job.job} user={job.user or '?'} {event}")


def write_line(text: str) -> None:
    """Adds a line to the log, or sends it to syslog if the log cannot be written."""
    line = printable(text)
    try:
        files.append_line(PATH, f"{time.strftime('%Y-%m-%dT%H:%M:%S%z')} {line}", mode=0o640)
    except OSError:
        import syslog

        syslog.openlog("gpuclaim", facility=syslog.LOG_DAEMON)
        syslog.syslog(line)


def write_ending(claim: JobClaim, ending: ClaimEnd) -> None:
    if ending.holder_log:
        write(claim, f"holder: {ending.holder_log[:_MAX_HOLDER_LOG]}")
    for overrun in shares.overruns(claim, ending.usage):
        write(claim, f"used up to {overrun}")
    for each in ending.intruders:
        write(claim, f"intruder on {each.uuid}: {each.describe()}, seen for {each.seen_seconds} s")
    write(claim, f"{_EVENTS[ending.how]} uuids={comma_list(claim.uuids)}")
