"""The keeper: a small process that keeps a user's claim alive for the workers of its owner.

A claim lives while any process has its descriptors, but workers are often started without them.
The keeper has them, and ends when the owner and all its family have. It never loads the driver.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Sequence

from gpuclaim.base import children, processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.families import Family
from gpuclaim.base.processes import Process, ProcessId

_MODULE = "gpuclaim.user_claims.keeper"
# These may linger after the gpuclaim command that started them, and are nobody's work.
_HELPERS = {"gpuclaim.holders", "gpuclaim.node.nvml.awake"}
_EXIT_TIME = 1.0
# It ends at once, since a program may wait for all its children. A container may have no shell.
_STARTER = """import posix, sys
if pid := posix.fork(): print(pid)
else: posix.dup2(2, 1); posix.execv(sys.argv[1], sys.argv[1:])"""


def start(claim_id: str, descriptors: Sequence[int]) -> Callable[[], None]:
    """Makes this process's claim last as long as its later children. Returns what undoes that."""
    import subprocess  # The keeper itself must start quickly.

    owner = processes.current().id
    command = children.module_command(_MODULE, claim_id, str(owner.pid), str(owner.start))
    starter = subprocess.run(
        [sys.executable, "-I", "-S", "-c", _STARTER, *command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        pass_fds=descriptors,
        start_new_session=True,
        cwd="/",
        check=False,
    )
    keeper = Process.find(int(starter.stdout or 0))
    # Only now, so the keeper stays in the family of an enclosing claim, and keeps that alive too.
    outer = Family.of_claim(claim_id).join()

    def stop() -> None:
        outer.join()
        if keeper:
            processes.kill_all([keeper.id], Deadline(_EXIT_TIME))
            with contextlib.suppress(ChildProcessError):  # A container's first process adopts it.
                os.waitpid(keeper.id.pid, os.WNOHANG)

    return stop


def workers(claim_id: str) -> list[Process]:
    """Returns the processes that the claim is kept for, oldest first."""
    members = Family.of_claim(claim_id).members()
    found = (each for each in members if _HELPERS.isdisjoint(each.read("cmdline").split("\0")))
    return sorted(found, key=lambda each: (each.id.start, each.id.pid))


def oldest_worker(claim_id: str) -> Process | None:
    """Returns a process to name for the claim. An inner claim's keeper stands for its workers."""
    for worker in workers(claim_id):
        inner = worker.read("cmdline").partition(f"\0{_MODULE}\0")[2].partition("\0")[0]
        if found := next(iter(workers(inner)), None) if inner else worker:
            return found
    return None


def end_if_idle(claim_id: str) -> None:
    """Ends the keeper of a claim whose owner and workers have gone, should it be slow to notice."""
    keepers = [each.id for each in processes.mentioning("cmdline", f"\0{_MODULE}\0{claim_id}\0")]
    if keepers and not workers(claim_id):
        processes.kill_all(keepers, Deadline(_EXIT_TIME))


def main(claim_id: str, pid: str, start: str) -> None:
    awaited = [ProcessId(int(pid), int(start))]
    while awaited:
        awaited[0].sleep_until_gone()
        awaited = [worker.id for worker in workers(claim_id)]


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)
