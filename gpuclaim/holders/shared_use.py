"""Measures a claim's own part of a GPU that others use too, and acts if it overruns its share."""

import os
from collections.abc import Sequence

from gpuclaim import schedulers
from gpuclaim.base.processes import Process
from gpuclaim.base.units import MIB
from gpuclaim.claims import shares
from gpuclaim.claims.record import AnyClaim, share_of
from gpuclaim.holders import notes
from gpuclaim.holders.telling import tell
from gpuclaim.node.gpus import GpuProcess
from gpuclaim.node.nvml.monitor import Load, WatchedGpu


class SharedUse:
    """One claim's use of one such GPU."""

    def __init__(self, claim: AnyClaim, uuid: str, gpu: WatchedGpu, kills: bool) -> None:
        self._claim, self._share, self._gpu, self._kills = claim, share_of(claim, uuid), gpu, kills
        self._has_warned = False
        self._listed: Sequence[GpuProcess] | None = None
        self._mib: int | None = None

    def load(self) -> Load:
        """Returns the claim's memory. Utilisation and energy cannot be told from the others'."""
        self._listed = self._gpu.listed()
        memory = schedulers.memory_of(self._claim, self._listed)
        self._mib = memory and memory // MIB
        return Load(memory_used=memory)

    def act_on_overrun(self) -> None:
        """Tells the claim's owner, once, if the last reading was over the share. It may end it."""
        if not self._share or not shares.is_over(self._share, self._mib):
            return
        family = self._family()
        if family and not self._has_warned:
            self._has_warned = True
            outcome = "It is being ended" if self._kills else "Others on that GPU may now fail"
            overrun = shares.describe_overrun(self._share, self._mib)
            tell(family[0], f"this job uses {overrun}. {outcome}.")
        if family and self._kills:
            notes.write("ended the job, which was over its share")
            for process in family:
                process.id.kill()

    def _family(self) -> list[Process]:
        """Returns the claim's processes on the GPU and their ancestors within it, oldest first."""
        on_gpu = filter(None, (Process.find(entry.pid) for entry in self._listed or ()))
        family = {each.id: each for process in on_gpu for each in (process, *process.ancestors())}
        own = (each for each in family.values() if schedulers.is_part_of(self._claim, each))
        # A scheduler's own processes are root's, and must live to see the job end.
        return sorted(
            (each for each in own if each.uid == os.getuid()),
            key=lambda each: (each.id.start, each.id.pid),
        )
