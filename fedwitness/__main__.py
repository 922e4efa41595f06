"""The command's entry point."""

import sys
from contextlib import nullcontext

from .running.processes import head_start


def main() -> None:
    # Before the commands are even imported, since a run's start waits on its launcher's imports.
    with head_start() if sys.argv[1:2] in (["run"], ["demo"]) else nullcontext():
        from .terminal.cli import run_command

        run_command()


if __name__ == "__main__":
    main()
