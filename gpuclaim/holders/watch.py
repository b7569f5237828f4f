"""Waits, cheaply, for a claim's job to end."""

import time

from gpuclaim import schedulers
from gpuclaim.base.deadline import Deadline
from gpuclaim.claims.ledger import Ledger
from gpuclaim.claims.record import JobClaim

_INTERVAL = 0.5
_LONGEST_INTERVAL = 60.0
# A short job can be over before its holder has had a look.
_FIRST_SIGHT_WITHIN = 15.0


def wait_for_job(ledger: Ledger[JobClaim], claim: JobClaim) -> None:
    """Returns once the job has no witness and must be over, or its claim has been ended."""
    saw_lasting_witness, pause = False, _INTERVAL
    first_sight = Deadline(_FIRST_SIGHT_WITHIN)
    while True:
        witnesses = schedulers.witnesses_for(claim.scheduler)
        if witness := witnesses.find(claim):
            saw_lasting_witness = saw_lasting_witness or witness.lasts_the_job
            pause = _INTERVAL
            while witness.proof.alive():
                time.sleep(_INTERVAL)
        elif (
            saw_lasting_witness
            or (witnesses.gets_lasting_witness(claim) and not first_sight.left)
            or witnesses.is_dead(claim)
            or all(other.id != claim.id for other in ledger.read())
        ):
            return
        else:
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_INTERVAL)
