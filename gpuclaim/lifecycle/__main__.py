"""What the hook scripts in hooks/ run: python -I -m gpuclaim.lifecycle HOOK SCHEDULER DAEMON_PID

A hook's time goes into imports, so this file only puts them in the quickest order.
"""

import gc
import os
import sys


def main() -> int:
    gc.disable()  # A hook is over too soon for garbage to matter.
    from gpuclaim.node.probe_fork import fork_child

    child = fork_child()
    from gpuclaim.node.probe import ForkedProbe

    with ForkedProbe(child) as probe:
        from gpuclaim.lifecycle import hook

        return hook.run(probe, *sys.argv[1:])


if __name__ == "__main__":
    os._exit(main())  # A normal exit would make a hook take a tenth longer.
