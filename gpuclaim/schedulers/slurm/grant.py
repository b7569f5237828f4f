"""Finds the GPUs that Slurm has granted a job with gres/gpu, and sees that its CUDA opens those."""

import contextlib
from collections.abc import Callable, Mapping, Sequence

from gpuclaim import schedulers
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import GpuClaimError, NotEnoughGpusError, SchedulerError
from gpuclaim.base.text import comma_list
from gpuclaim.node import device_files
from gpuclaim.node.gpus import Gpu, cards
from gpuclaim.schedulers.slurm import devices, numbering, task_files
from gpuclaim.schedulers.slurm.conf import SlurmConf
from gpuclaim.schedulers.slurm.controller import Controller
from gpuclaim.schedulers.slurm.devices import Device
from gpuclaim.schedulers.slurm.liveness import SlurmLiveness
from gpuclaim.schedulers.slurm.slurmd import Slurmd

# Under AutoDetect, a cold driver makes slurmd slow. It is asked again once the probe has waited.
_FIRST_TRY = 2.0


class Grant:
    """One job's share of this node's devices. `variables` are those of its Prolog."""

    def __init__(
        self,
        variables: Mapping[str, str],
        conf: SlurmConf,
        controller: Controller,
        find_slurmd: Callable[[Deadline], Slurmd],
        prefer_uuids: bool,
    ) -> None:
        self._variables, self._conf, self._controller = variables, conf, controller
        self._find_slurmd, self._prefer_uuids = find_slurmd, prefer_uuids
        self._answer: tuple[list[Device], list[Device]] | None = None

    def may_be_ours(self, deadline: Deadline) -> bool:
        """Whether it may have an NVIDIA GPU or instance. This needs no driver."""
        with contextlib.suppress(GpuClaimError):
            _, granted = self._devices(deadline.within(_FIRST_TRY), is_last_try=False)
            return any(device.is_ours for device in granted)
        return device_files.has_nvidia_files()

    def select(self, node: Sequence[Gpu], deadline: Deadline) -> list[Gpu]:
        """Returns the GPUs that the job's CUDA will open, in the order that it will see them."""
        offered, granted = self._devices(deadline)
        confined = self._conf.constrains_devices
        # A site can tell Slurm not to set the variable at all.
        has_variable = "CUDA_VISIBLE_DEVICES" in self._variables
        if not has_variable or not can_translate(self._conf):
            numbering.remove_table()
        elif confined or not _could_collide(offered, node):
            mode = numbering.write_table(offered, node, confined, self._prefer_uuids)
            gpus = devices.gpus_of(granted, node)
            if self._conf.autodetects:  # Slurm names instances by UUID, and those are put last.
                gpus.sort(key=lambda gpu: bool(gpu.instance))
            return sorted(gpus) if confined and mode == numbering.KEEP else gpus
        if not has_variable or names_by_uuid(offered, self._conf):
            return devices.gpus_of(granted, node)
        # Slurm gives an instance's UUID if it knows that, and a number would lead nowhere certain.
        instances = devices.gpus_of([device for device in granted if device.is_instance], node)
        whole = [device for device in granted if device.is_whole]
        return [*(self._untranslated(offered, whole, node, deadline) if whole else []), *instances]

    def _devices(
        self, deadline: Deadline, is_last_try: bool = True
    ) -> tuple[list[Device], list[Device]]:
        """Returns all the node's devices, and those that are the job's."""
        if not self._answer:
            offered = self._find_slurmd(deadline).devices(deadline)
            numbers = self._numbers(offered, deadline, is_last_try)
            if max(numbers) >= len(offered):
                raise SchedulerError(
                    f"Slurm granted its GPU {max(numbers)}, but `slurmd -G` lists {len(offered)}"
                )
            self._answer = offered, [offered[number] for number in sorted(numbers)]
        return self._answer

    def _numbers(
        self, offered: Sequence[Device], deadline: Deadline, is_last_try: bool
    ) -> set[int]:
        """Returns the places of the job's devices in Slurm's list."""
        numbers = set(map(int, self._variables["SLURM_JOB_GPUS"].split(",")))
        # Of a grant that spans types, newer releases tell the Prolog of only the last type.
        if len({device.type for device in offered}) > 1:
            job, node = self._variables["SLURM_JOB_ID"], self._conf.node
            try:
                granted = self._controller.granted(job, node, deadline)
                numbers.update(n for each in granted if each.name == "gpu" for n in each.numbers)
            except GpuClaimError:
                if not is_last_try:  # A slow controller gets more time in `select`.
                    raise
        return numbers

    def _untranslated(
        self,
        offered: Sequence[Device],
        granted: Sequence[Device],
        node: Sequence[Gpu],
        deadline: Deadline,
    ) -> list[Gpu]:
        """Returns the GPUs that Slurm's own numbers lead to."""
        confined, ours = self._conf.constrains_devices, [d for d in granted if d.is_ours]
        if confined:
            gpus = devices.gpus_of(ours, node)
            if all(gpu.minor is None for gpu in devices.unoffered(offered, node)):
                return sorted(gpus)
        else:
            last = max((device.number for device in ours), default=-1)
            if unhealthy := next(
                (g for g in cards(node)[: last + 1] if g.cuda_may_skip and not g.mig), None
            ):
                raise NotEnoughGpusError(
                    f"CUDA may not count GPU {unhealthy.number}, so Slurm's numbers are in doubt: "
                    f"{unhealthy.fault or 'its bus id is unknown'}"
                )
        counted = cuda_order(node, self._conf, deadline)
        gpus = numbering.opened(granted, offered, counted, confined)
        if len(gpus) < len(ours):
            numbers = comma_list(device.number for device in ours)
            raise NotEnoughGpusError(f"Slurm granted GPUs {numbers}, but CUDA sees {len(counted)}")
        return gpus


def can_translate(conf: SlurmConf) -> bool:
    """Whether the node's set-up lets the TaskProlog translate.

    A site's MPS server follows Slurm's own numbers, so there all jobs have to.
    """
    return conf.runs_task_prolog and (conf.constrains_devices or not conf.offers("mps"))


def has_untranslated_jobs() -> bool:
    """Whether jobs are running that began with no table, as they do before an install.

    They are on the GPUs that Slurm's numbers led them to, so translating could send others there.
    """
    # The table is looked for last, because a Prolog writes it before its claim and its status file.
    has_jobs = schedulers.job_ledger().live() or any(
        task_files.read(task_files.of_job(job)) is None for job in SlurmLiveness().jobs_with_tasks()
    )
    return bool(has_jobs) and not numbering.has_table()


def _could_collide(offered: Sequence[Device], node: Sequence[Gpu]) -> bool:
    """Whether translating could send an unconfined job to the GPU of one that is running."""
    return numbering.misleads(offered, node, confined=False) and has_untranslated_jobs()


def names_by_uuid(offered: Sequence[Device], conf: SlurmConf) -> bool:
    """Whether Slurm gives tasks UUIDs and not numbers. It knows them only through AutoDetect."""
    return conf.autodetects and any(device.by_uuid for device in offered)


def cuda_order(node: Sequence[Gpu], conf: SlurmConf, deadline: Deadline) -> list[Gpu]:
    """Returns the GPUs as a task's CUDA counts them. Only the TaskProlog makes that PCI order."""
    from gpuclaim.node import visible

    order = "PCI_BUS_ID" if conf.runs_task_prolog else "FASTEST_FIRST"
    return visible.gpus({"CUDA_DEVICE_ORDER": order}, node, deadline)
