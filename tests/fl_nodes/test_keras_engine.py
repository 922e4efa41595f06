"""Keras models, in a process of their own: TensorFlow would break the forks of the other tests."""

import importlib.util
import subprocess
import sys

import pytest

from tests.support.running import ROOT


@pytest.mark.skipif(not importlib.util.find_spec("keras"), reason="the extra keras is not installed")
def test_keras_models():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/support/keras_cases.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
