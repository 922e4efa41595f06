"""What the runs of a sweep or of a script share, which is their imports and their data, and what they do not."""

import json
import os
import subprocess
import sys
import tempfile

import numpy as np
import psutil
import pytest

import fedwitness
from fedwitness.experiment.data import load_with_digest
from fedwitness.simulation import shared_data
from fedwitness.simulation.shared_data import load_shared, sharing_key
from tests.support.long_run import is_alive
from tests.support.running import SMALL, first_scenario, wait_until, write

NOSY = """
    import dataclasses, gc, json, os, pathlib, sys, threading, fedwitness

    @dataclasses.dataclass
    class Nosy(fedwitness.Attack):
        spoils: bool = False

        def __post_init__(self):
            data = [one for one in gc.get_objects() if type(one) is fedwitness.DataSet]
            data *= "pytest" not in sys.modules  # Only the launcher's, and none that another test has left.
            if data:
                seen = [os.environ.get("FEDWITNESS_EVM_KEY"), os.environ.get("NOTE"), threading.active_count()]
                with pathlib.Path(__file__).with_name("seen").open("a") as file:
                    print(json.dumps([*seen, os.getppid(), data[0].train.y.flags.owndata]), file=file)
            if data and self.spoils:
                data[0].train.y[:] = 0
                sys.modules["torch"].nn.functional.relu = lambda x, inplace: x

        def attack_data(self, samples, context):
            return samples
"""


def seen(folder):
    return [json.loads(line) for line in (folder / "seen").read_text().splitlines()]


def test_a_plug_in_that_spoils_the_data_and_torch_spoils_only_its_own_run(tmp_path, clean_run, monkeypatch):
    monkeypatch.setenv("FEDWITNESS_EVM_KEY", "secret")
    attack = {"name": f"{write(tmp_path / 'nosy.py', NOSY)}:Nosy", "spoils": False}
    sweep = {"attacks.0.spoils": [True, False], "workers": [64]}  # So that one ends before the other starts.
    spoilt, clean = fedwitness.run(SMALL | {"attacks": [attack], "report": False, "sweep": sweep}, tmp_path / "o").rows
    assert spoilt["accuracy"] < 0.2 and clean["final_model"] == clean_run.final_model
    first, second = seen(tmp_path)
    assert first == second == [None, None, 1, first[3], False]  # One parent, and labels that lie in the shared file.


def test_a_run_whose_process_is_killed_stops_no_other(tmp_path):
    code = """
        import os, sys, fedwitness

        if sys.argv[0] == "fedwitness.sweeps.jobs":
            os.kill(os.getpid(), 9)

        class Nothing(fedwitness.Attack):
            def attack_data(self, samples, context):
                return samples
    """
    sweep = {"attacks": [[f"{write(tmp_path / 'kills.py', code)}:Nothing"], []]}
    killed, other = fedwitness.run(SMALL | {"rounds": 1, "report": False, "sweep": sweep}, tmp_path / "out").rows
    assert (killed["error"], other["status"]) == ("its process ended with code -9", "completed")


@pytest.fixture
def load(monkeypatch):
    """Loads a scenario's data through one shared file, and says whether that took a reader."""
    reads = []
    monkeypatch.setattr(shared_data, "load_with_digest", lambda *given: reads.append(1) or load_with_digest(*given))

    def load(**data):
        reads.clear()
        settings, events = first_scenario({"data": data}).data, []
        loaded, sha256 = load_shared(os.dup(file.fileno()), settings, events.append, "classes")
        return loaded, sha256, events, bool(reads)

    with tempfile.TemporaryFile() as file:
        yield load


def table(folder, first):
    rows = [f"{first},a", ",b", *(f"{n},{'ab'[n % 2]}" for n in range(20))]
    return {"name": "csv", "label": "y", "path": str(write(folder / "t.csv", "\n".join(["x,y", *rows])))}


def test_data_is_read_again_after_an_edit_or_with_other_options(load, tmp_path, monkeypatch):
    data = table(tmp_path, 1)
    assert load(**data)[3] and load(**data)[3]  # Within one tick of a coarse clock, an edit would not show.
    monkeypatch.setattr(shared_data, "_CLOCK_NANOSECONDS", 0)
    (_, first, notes, was_read), again = load(**data), load(**data, partition="dirichlet")
    assert was_read and notes and again[1:] == (first, notes, False)
    assert load(**data, test_fraction=0.5)[1] != first
    assert load(**table(tmp_path, 999))[1] != first


def test_shared_arrays_keep_their_layout(load, monkeypatch):
    x = np.arange(96, dtype=np.float32).reshape(4, 2, 3, 4).transpose(0, 3, 1, 2)
    made = fedwitness.DataSet(fedwitness.Samples(x, np.arange(4) % 2), fedwitness.Samples(x[::2], np.arange(2)))
    monkeypatch.setattr(shared_data, "load_with_digest", lambda *_: (made, made.digest()))
    shared = load()[0]
    assert shared is not made and shared.digest() == made.digest() and shared.train.x.strides == x.strides


def test_data_that_a_users_code_may_affect_is_not_shared(tmp_path):
    own = f"{write(tmp_path / 'own.py', 'def read(path): ...')}:read"
    assert sharing_key(first_scenario({})) == sharing_key(first_scenario({"seed": 1, "data": {"partition": "shards"}}))
    assert [sharing_key(first_scenario({"data": {key: own}})) for key in ("name", "shaper", "downloader")] == [None] * 3


SCRIPT = """
    import json, os, sys, fedwitness
    scenario = json.loads(sys.argv[1])
    for n in range(4):
        os.environ["NOTE"] = "late" if n == 3 else "early"
        print(fedwitness.run(scenario, f"run-{n}", {"attacks.0.spoils": n == 1}).final_model, flush=True)
        if n == 2:
            input()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only on Linux are a script's imports kept")
def test_a_scripts_runs_share_imports_until_its_environment_changes(tmp_path, clean_run):
    attack = {"name": f"{write(tmp_path / 'nosy.py', NOSY)}:Nosy", "spoils": False}
    command = [
        sys.executable,
        write(tmp_path / "s.py", SCRIPT),
        json.dumps(SMALL | {"attacks": [attack], "report": False}),
    ]
    with psutil.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as script:
        models = [script.stdout.readline().strip() for _ in range(3)]
        (server,) = script.children()
        script.communicate("\n", timeout=120)
    assert models[0] == models[2] == clean_run.final_model != models[1]
    parents = [("early", script.pid), ("early", server.pid), ("early", server.pid), ("late", script.pid)]
    assert [(note, parent) for _, note, _, parent, is_own in seen(tmp_path) if is_own] == parents
    wait_until(lambda: not is_alive(server))
