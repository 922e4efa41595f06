"""Runs a launcher on a run folder, and passes on the events of its processes."""

from collections.abc import Callable

from fedwitness.fl_nodes.events import Emit

from ..runs.events import ProcessFailed, SettingRefused
from ..runs.folder import RunFolder
from ..runs.journal import Journal, parse_events
from ..runs.locks import raise_if_stopped
from .launcher_process import take_launcher

Failure = ProcessFailed | SettingRefused


def run_processes(
    folder: RunFolder, lock: int, journal: Journal, on_event: Emit, meanwhile: Callable[[], None]
) -> Failure | None:
    """Run the launcher on the folder, pass each event to `on_event`, and return the first failure, if any.

    `meanwhile` is called once, while the launcher loads.
    It returns, or raises, only when every process has ended and all its events are delivered.
    The processes all hold `lock`, so no other run starts in the folder while one of them is left.
    """
    launcher = take_launcher()
    try:
        launcher.launch(str(folder.path.absolute()), journal.write.descriptor, lock)
        meanwhile()
        while not launcher.has_ended():
            for event in journal.news():
                on_event(event)
            raise_if_stopped(folder)
    finally:
        failures = parse_events(launcher.end(), "the launcher's pipe")
        for event in journal.news():
            on_event(event)
    return next((event for event in failures if isinstance(event, Failure)), None)
