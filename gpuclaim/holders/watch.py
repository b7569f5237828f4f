"""Waits, cheaply, for a claim's job to end."""

import os
import time

from gpuclaim.claims.ledger import Ledger
from gpuclaim.claims.record import Record
from gpuclaim.claims.shared_ledger import SharedLedger
from gpuclaim.claims.witnesses import Witnesses

_INTERVAL = 0.5
_LONGEST_INTERVAL = 60.0


def wait_until_over(ledger: Ledger, claim: Record) -> None:
    if isinstance(ledger, SharedLedger):
        ledger.wait_for_end(claim)
        return
    absence_is_proof, pause = False, _INTERVAL
    while True:
        witnesses = Witnesses()
        if witness := witnesses.find(claim):
            absence_is_proof |= witness.lasts_the_job
            pause = _INTERVAL
            while witness.process.alive():
                time.sleep(_INTERVAL)
        elif (
            absence_is_proof
            or witnesses.judge(claim) is False
            or not os.path.exists(ledger.path(claim.uuids[0], claim))
        ):
            return
        else:
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_INTERVAL)
