"""The command's entry point."""

import sys
from contextlib import nullcontext

from .running.processes import head_start


def main() -> None:
    will_run = sys.argv[1:2] in (["run"], ["demo"]) and {"--dry-run", "--help"}.isdisjoint(sys.argv)
    # Before the commands are even imported, since a run's start waits on its launcher's imports.
    with head_start() if will_run else nullcontext():
        from .terminal.cli import run_command

        run_command()


if __name__ == "__main__":
    main()
