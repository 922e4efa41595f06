"""What the launcher is like when it forks, and which GPU each process gets. A plug-in stands in for the GPUs."""

import json
import signal
import subprocess

import psutil
import pytest

import fedwitness
from tests.support.long_run import is_alive
from tests.support.running import COMMAND, SMALL, wait_until, write

pytestmark = pytest.mark.cold

MODEL = """
    import json, multiprocessing, os, pathlib, sys, threading
    import numpy as np, torch

    def note(name, value):
        with pathlib.Path(__file__).with_name(name).open("a") as file:
            file.write(json.dumps(value) + "\\n")

    if "fedwitness.simulation.launcher" in sys.modules:
        note("environment", dict(filter(lambda pair: "NVML" in pair[0] or "OBJC" in pair[0], os.environ.items())))
        os.register_at_fork(before=lambda: note("threads", threading.active_count()))
        kinds = ["H100", "H100", "T4", "H100"]
        torch.cuda.device_count, torch.cuda.get_device_name = lambda: len(kinds), kinds.__getitem__
        if "STARTS_CUDA" in os.environ:
            torch.cuda.is_initialized = lambda: True

    class Learner:
        def initialize(self):
            note("gpus", [multiprocessing.current_process().name, os.environ.get("CUDA_VISIBLE_DEVICES")])
            self.weights = [np.zeros(3, np.float32)]
        def get_parameters(self):
            return self.weights
        def set_parameters(self, weights):
            self.weights = weights
        def train(self, x, y, hyperparameters, rng):
            self.weights = [self.weights[0] + y.mean().astype(np.float32)]
        def evaluate(self, x, y):
            return 1.0, 0.5
"""


@pytest.fixture
def model(tmp_path):
    return f"{write(tmp_path / 'model.py', MODEL)}:Learner"


def notes(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, ["0", "1", "3", "0"]), ("GPU-a,GPU-b,GPU-c,GPU-d", ["GPU-a", "GPU-b", "GPU-d", "GPU-a"])],
)
def test_workers_and_the_server_take_turns_at_the_gpus_of_one_kind(
    run, model, tmp_path, monkeypatch, visible, expected
):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    run(rounds=1, workers=3, device="cuda", model=model, report=False)
    built_in = {process: gpu for process, gpu in notes(tmp_path / "gpus") if process.startswith("the ")}
    assert built_in == dict(
        zip([*(f"the worker of client-{n}" for n in range(3)), "the server"], expected, strict=True)
    )
    assert "MainProcess" not in dict(notes(tmp_path / "gpus"))
    assert set(notes(tmp_path / "threads")) == {1}
    assert notes(tmp_path / "environment") == [
        {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES"}
    ]


def test_a_file_that_starts_cuda_as_it_loads_is_refused(run, model, monkeypatch):
    monkeypatch.setenv("STARTS_CUDA", "1")
    with pytest.raises(fedwitness.InputError, match="started CUDA while it was loaded"):
        run(device="cuda", model=model)


def test_a_launcher_that_is_still_trying_the_model_ends_with_the_command(tmp_path):
    slow = f"""
        import pathlib, time
        def model():
            pathlib.Path({str(tmp_path / "preparing")!r}).touch()
            time.sleep(600)
    """
    scenario = SMALL | {"model": f"{write(tmp_path / 'slow.py', slow)}:model"}
    command = [*COMMAND, "run", write(tmp_path / "s.yaml", json.dumps(scenario)), "--out", tmp_path / "run"]
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as runner:
        wait_until((tmp_path / "preparing").exists, 120)
        launcher, trial = runner.children(recursive=True)
        runner.send_signal(signal.SIGKILL)
    wait_until(lambda: not (is_alive(launcher) or is_alive(trial)))
