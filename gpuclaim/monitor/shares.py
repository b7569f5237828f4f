"""Watches a claim's own part of a GPU that others use too."""

from collections.abc import Sequence

from gpuclaim import schedulers
from gpuclaim.base.processes import Process
from gpuclaim.base.units import MIB
from gpuclaim.claims import log, shares
from gpuclaim.claims.record import AnyClaim, JobClaim, share_of
from gpuclaim.monitor.owner import Owner
from gpuclaim.node.gpus import GpuProcess
from gpuclaim.node.nvml.monitor import Load, WatchedGpu


class SharedUse:
    """Reads the claim's memory there, and acts if the claim is over its share."""

    def __init__(self, claim: AnyClaim, uuid: str, gpu: WatchedGpu, owner: Owner) -> None:
        self._claim, self._share, self._gpu, self._owner = claim, share_of(claim, uuid), gpu, owner
        self._has_warned = False
        self._listed: Sequence[GpuProcess] | None = None
        self._mib: int | None = None

    def load(self) -> Load:
        """Returns the claim's memory. Utilisation and energy cannot be told from the others'."""
        self._listed = self._gpu.listed()
        memory = schedulers.memory_of(self._claim, self._listed)
        self._mib = memory and memory // MIB
        return Load(memory_used=memory)

    def act_on_overrun(self, kills: bool) -> None:
        """Tells the claim's owner, once, if the last reading was over the share. It may end it."""
        if not self._share or not shares.is_over(self._share, self._mib):
            return
        family = self._own_processes()
        if family and not self._has_warned:
            self._has_warned = True
            outcome = "It is being ended" if kills else "Others on that GPU may now fail"
            overrun = shares.describe_overrun(self._share, self._mib)
            self._owner.tell(f"this job uses {overrun}. {outcome}.")
            self._owner.deliver()
        if family and kills:
            if isinstance(self._claim, JobClaim):
                log.write(self._claim, "ended the job, which was over its share")
            for process in family:
                process.id.kill()

    def _own_processes(self) -> list[Process]:
        """Returns the claim's processes on the GPU and their ancestors within it, oldest first."""
        on_gpu = filter(None, (Process.find(entry.pid) for entry in self._listed or ()))
        family = {each.id: each for process in on_gpu for each in (process, *process.ancestors())}
        own = (each for each in family.values() if schedulers.is_part_of(self._claim, each))
        # A scheduler's own processes are root's, and must live to see the job end.
        return sorted(
            (each for each in own if each.uid == self._owner.uid),
            key=lambda each: (each.id.start, each.id.pid),
        )
