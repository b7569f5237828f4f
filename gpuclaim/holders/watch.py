"""Waits, cheaply, for a claim's job to end."""

import os
import time

from gpuclaim.base import processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.claims.ledger import Ledger
from gpuclaim.claims.record import Record
from gpuclaim.claims.shared_ledger import SharedLedger
from gpuclaim.claims.witnesses import Witnesses

_INTERVAL = 0.5
_LONGEST_INTERVAL = 60.0
# A short job can be over before its holder has had a look.
_FIRST_SIGHT_WITHIN = 15.0


def wait_until_over(ledger: Ledger, claim: Record) -> None:
    if isinstance(ledger, SharedLedger):
        ledger.wait_for_end(claim)
        return
    absence_is_proof, pause = False, _INTERVAL
    first_sight = Deadline(_FIRST_SIGHT_WITHIN)
    while True:
        witnesses = Witnesses()
        if witness := witnesses.find(claim):
            absence_is_proof |= witness.lasts_the_job
            pause = _INTERVAL
            while witness.process.alive():
                time.sleep(_INTERVAL)
        elif (
            absence_is_proof
            or (claim.contained and not first_sight.left and not processes.others_are_hidden())
            or witnesses.judge(claim) is False
            or not os.path.exists(ledger.path(claim.uuids[0], claim))
        ):
            return
        else:
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_INTERVAL)
