"""Runs the real command, in real processes."""

import csv
import json
import sys
import textwrap
import time
from pathlib import Path

import pytest

from fedwitness.scenarios.loading import load_plan
from tests.support import warm

ROOT = Path(__file__).parents[2]
COMMAND = [str(Path(sys.executable).with_name("fedwitness"))]
DATA = ROOT.parent / "shared" / "data"
MNIST = DATA / "mnist"
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")

needs_data = pytest.mark.skipif(not DATA.is_dir(), reason=f"the samples of real data sets are not in {DATA}")
needs_mnist = pytest.mark.skipif(not MNIST.is_dir(), reason=f"the original MNIST files are not in {MNIST}")
needs_fashion_mnist = pytest.mark.skipif(
    not FASHION_MNIST.is_dir(), reason="Debian's package dataset-fashion-mnist is not installed"
)

SMALL = {"rounds": 2, "data": {"samples_per_client": 200}, "clients": {"count": 3}}


def cli(*arguments, cwd=None, code=0):
    done = warm.run([*COMMAND, *map(str, arguments)], cwd=cwd, timeout=300)
    assert done.returncode == code, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def read_json(path):
    return json.loads(path.read_text())


def read_metrics(folder):
    with (folder / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def first_scenario(source, overrides=None):
    return load_plan(source, overrides).runs[0][1]
