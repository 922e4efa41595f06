"""The modules beside a plug-in are its own."""

import hashlib
import os
import pickle
import subprocess
import sys
from pathlib import Path

import cloudpickle
import pytest
from safetensors.numpy import load_file

import fedwitness
from fedwitness.errors import BadSetting
from fedwitness.plugins.files import load_file as load_plug_in
from fedwitness.plugins.helpers import helper_files
from tests.support.running import write

WAYS = {
    "at the top": "from layers import WIDTH\ndef width(): return WIDTH",
    "lazily": "def width():\n    import layers\n    return layers.WIDTH",
    "relatively": "from .layers import WIDTH\ndef width(): return WIDTH",
    "through a helper": "from parts.outer import width",
    "by name": "import importlib\ndef width(): return importlib.import_module('layers').WIDTH",
    "by a computed name": "import importlib\ndef width(n='layers'): return importlib.import_module(n).WIDTH",
    "after its own insert": "import os, sys\nsys.path.insert(0, os.path.dirname(__file__))\nfrom parts.outer import *",
}


def plug_in(folder, code, width):
    write(folder / "layers.py", f"WIDTH = {width}\nclass Box:\n    width = WIDTH")
    write(folder / "parts/outer.py", "def width():\n    from layers import WIDTH\n    return WIDTH")
    return write(folder / "net.py", code)


@pytest.mark.parametrize("way", WAYS)
def test_two_folders_keep_their_own_helpers_and_an_edit_is_seen(tmp_path, way):
    path = list(sys.path)
    files = [plug_in(tmp_path / str(width), WAYS[way], width) for width in (4, 8)]
    small, large = (load_plug_in(file)["width"] for file in files)
    assert (small(), large(), small(), sys.path) == (4, 8, 4, path)
    assert tmp_path / "8/layers.py" in helper_files(f"{files[1]}:width")

    before = (helper := tmp_path / "8/layers.py").stat()
    helper.write_text(helper.read_text().replace("8", "9"))
    os.utime(helper, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (load_plug_in(files[1])["width"](), load_plug_in(files[0])["width"]()) == (9, 4)


def test_a_folder_that_a_plug_in_puts_on_the_path_is_its_own_too(tmp_path):
    code = "import sys, pathlib\nsys.path.append(str(pathlib.Path(__file__).parent / 'lib'))\n"
    for width in 4, 8:
        helper = write(tmp_path / f"{width}/lib/deep.py", f"WIDTH = {width}")
        file = write(tmp_path / f"{width}/net.py", code + "def width():\n    import deep\n    return deep.WIDTH")
        assert (load_plug_in(file)["width"](), helper_files(f"{file}:width")) == (width, [helper])


def test_another_folders_helper_is_not_found_and_no_library_is_shadowed(tmp_path):
    write(tmp_path / "one/only_here.py", "WIDTH = 4")
    load_plug_in(write(tmp_path / "one/net.py", "import only_here"))
    with pytest.raises(BadSetting, match="No module named 'only_here'"):
        load_plug_in(write(tmp_path / "two/net.py", "import only_here"))
    with pytest.raises(BadSetting, match="cannot import name 'DEPTH' from 'only_here'"):
        load_plug_in(write(tmp_path / "one/other.py", "from only_here import DEPTH"))
    write(tmp_path / "two/numpy.py", "raise SystemExit")
    found = load_plug_in(write(tmp_path / "two/random.py", "import numpy, random"))
    assert (found["numpy"], found["random"]) == (sys.modules["numpy"], sys.modules["random"])


@pytest.mark.parametrize("marker", ["__init__.py", "README"])
@pytest.mark.parametrize(
    "line",
    [
        "from app.nets.layers import WIDTH",
        "import app.nets.layers\nWIDTH = app.nets.layers.WIDTH",
        "import app.nets.layers as mine\nWIDTH = mine.WIDTH",
        "from . import layers\nWIDTH = layers.WIDTH",
        "from layers import WIDTH",
    ],
)
def test_a_plug_in_imports_its_own_package(tmp_path, line, marker):
    for width in 4, 8:
        for package in "app", "app/nets":
            write(tmp_path / str(width) / package / marker, "")
        file = plug_in(tmp_path / f"{width}/app/nets", line, width)
        assert load_plug_in(file)["WIDTH"] == width and file.with_name("layers.py") in helper_files(str(file))


def test_a_package_may_import_the_plug_in_and_runs_each_module_once(tmp_path):
    write(tmp_path / "app/__init__.py", "from .nets.net import shared")
    write(tmp_path / "app/common.py", "shared = object()")
    write(tmp_path / "app/nets/__init__.py", "")
    found = load_plug_in(write(tmp_path / "app/nets/net.py", "from ..common import shared\nimport app.common"))
    assert found["shared"] is found["app"].common.shared is found["app"].shared


def test_what_a_plug_in_pickles_comes_back_in_another_process(tmp_path):
    files = [plug_in(tmp_path / str(width), "from layers import Box", width) for width in (4, 8)]
    kept = cloudpickle.dumps([load_plug_in(file)["Box"]() for file in files])
    code = "import pickle, sys; print([box.width for box in pickle.load(sys.stdin.buffer)])"
    assert subprocess.check_output([sys.executable, "-c", code], input=kept).strip() == b"[4, 8]"


def test_a_pickle_by_plain_names_finds_the_plug_in_and_its_helper(tmp_path):
    """The first release stored state so, and a user's own torch.save does."""
    write(tmp_path / "remembered.py", "class Box: pass")
    code = "import pickle\nclass Own: pass\ndef read(data): return pickle.loads(data)"
    found = load_plug_in(file := write(tmp_path / "attack.py", code))
    old_name = f"fedwitness_plugin_{hashlib.sha256(bytes(file)).hexdigest()[:16]}"
    assert pickle.loads(f"c{old_name}\nOwn\n.".encode()) is found["Own"]
    box = found["read"](b"cremembered\nBox\n.")
    assert pickle.loads(b"cremembered\nBox\n.") is box
    assert Path(sys.modules[box.__module__].__file__) == tmp_path / "remembered.py"


def test_each_run_of_a_sweep_trains_its_own_model_and_an_edited_helper_repeats_it(tmp_path):
    code = """
        from torch import nn

        def build(classes):
            from layers import WIDTH
            return nn.Sequential(nn.Flatten(), nn.Linear(784, WIDTH), nn.Linear(WIDTH, classes))
    """
    models = [f"{plug_in(tmp_path / name, code, width)}:build" for name, width in (("small", 4), ("large", 8))]
    scenario = {"rounds": 1, "data": {"samples_per_client": 20}, "report": False, "sweep": {"model": models}}

    def sweep():
        rows = fedwitness.run(scenario, tmp_path / "out").rows
        files = (tmp_path / f"out/{row['run']}/nodes/server/models/{row['final_model']}.safetensors" for row in rows)
        return rows, [len(load_file(file)["1.weight"]) for file in files]

    first, widths = sweep()
    assert (widths, [row["model"] for row in first]) == ([4, 8], ["small/net.py:build", "large/net.py:build"])
    write(tmp_path / "large/layers.py", "WIDTH = 6")
    second, widths = sweep()
    assert (widths, second[0]) == ([4, 6], first[0])
