"""Waits, cheaply, for a claim's job to end."""

import time

from gpuclaim import schedulers
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.processes import ProcessId
from gpuclaim.claims.ledger import Ledger
from gpuclaim.claims.record import JobClaim

_INTERVAL = 0.5
_LONGEST_INTERVAL = 60.0
# A short job can be over before its holder has had a look.
_FIRST_SIGHT_WITHIN = 15.0


def wait_for_job(ledger: Ledger[JobClaim], claim: JobClaim) -> None:
    """Returns once the job has no sign of life and must be over, or its claim has been ended."""
    saw_lasting_sign, pause = False, _INTERVAL
    first_sight = Deadline(_FIRST_SIGHT_WITHIN)
    while True:
        liveness = schedulers.liveness_for(claim.scheduler)
        if sign := liveness.find(claim):
            saw_lasting_sign = saw_lasting_sign or sign.lasts_the_job
            pause = _INTERVAL
            if isinstance(sign.proof, ProcessId):
                sign.proof.sleep_until_gone()
            while sign.proof.alive():
                time.sleep(_INTERVAL)
        elif (
            saw_lasting_sign
            or (liveness.gets_lasting_sign(claim) and not first_sight.left)
            or liveness.is_dead(claim)
            or all(other.id != claim.id for other in ledger.read())
        ):
            return
        else:
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_INTERVAL)
