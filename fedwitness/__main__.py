"""The command's entry point."""

import gc
import sys

_STARTS_NO_RUN = {"--dry-run", "--help", "consortium"}


def main() -> None:
    if next((argument for argument in sys.argv[1:] if argument != "--"), None) == "audit":
        from .terminal.audit_process import run_in_child

        run_in_child(_run_command)
    elif sys.argv[1:2] in (["run"], ["demo"], ["resume"]) and _STARTS_NO_RUN.isdisjoint(sys.argv):
        from .simulation.launcher_process import early_launcher

        # Before the commands are even imported, since a run's start waits on its launcher's imports.
        with early_launcher():
            _run_command()
    else:
        _run_command()


def _run_command() -> None:
    gc.disable()  # Imports make many objects and next to no garbage.
    from .terminal.cli import run_command

    gc.freeze()
    gc.enable()
    run_command()


if __name__ == "__main__":
    main()
