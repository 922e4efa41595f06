"""A run that goes on until a test ends it."""

import subprocess
from contextlib import suppress

import psutil

from tests.support.running import COMMAND, read_metrics, wait_until


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class LongRun:
    def __init__(self, folder, *settings):
        self.folder = folder
        keys = ["rounds=1000", "data.samples_per_client=32", "workers=2", *settings]
        command = [*COMMAND, "run", "demo", "--out", folder, *(f"--set={key}" for key in keys)]
        self.log = folder.with_suffix(".log")
        with self.log.open("w") as log:
            self.runner = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        self.processes = []

    def reach_round(self, number):
        wait_until(lambda: (self.folder / "metrics.csv").exists() and len(read_metrics(self.folder)) >= number, 120)
        (launcher,) = psutil.Process(self.runner.pid).children()
        self.processes = [
            launcher,
            *sorted(launcher.children(), key=lambda p: (p.pid - launcher.pid) % 2**22),
        ]
        names = ["launcher", "gateway", "server", "worker", "other worker", "relay"]
        self.by_role = dict(zip(names, self.processes, strict=False))  # Only a run that needs a relay has one.

    def end(self):
        self.runner.kill()
        self.runner.wait()
        wait_until(lambda: not any(map(is_alive, self.processes)))
