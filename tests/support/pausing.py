"""A plug-in that measures nothing. Loading it in a launcher lays the traps that the environment asks for.

PAUSE_AT is a JSON list of traps: a module, a function in it, and a text that its arguments must hold. The first such
call stops every process of the run, and leaves a file with the launcher's process id in the folder PAUSES.
"""

import functools
import importlib
import json
import os
import signal
import sys
from pathlib import Path


class Nothing:
    def __call__(self, context):
        return {}


def _lay_trap(sprung, module, name, text):
    owner, function = name.split(".")
    holder = getattr(importlib.import_module(module), owner)
    original = getattr(holder, function)

    @functools.wraps(original)
    def trapped(*arguments, **keys):
        if not sprung.exists() and text in repr((arguments, keys)):
            sprung.write_text(str(os.getpgrp()))
            os.killpg(0, signal.SIGSTOP)
        return original(*arguments, **keys)

    setattr(holder, function, trapped)


if "fedwitness.simulation.launcher" in sys.modules:
    for number, trap in enumerate(json.loads(os.environ.get("PAUSE_AT", "[]"))):
        _lay_trap(Path(os.environ["PAUSES"], str(number)), *trap)
