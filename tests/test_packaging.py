"""The package as users get it. Dependencies come from the tests' environment, not from a download."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.support.running import ROOT, read_json, write

FOLDERS = ("attacks", "chaincode", "fl_nodes", "interceptor", "ledger_gateway", "network")


def call(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    copy = tmp_path_factory.mktemp("checkout")
    for name in "fedwitness", *FOLDERS:
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "setup.cfg", "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    """Built by way of the source archive, so that this too must be whole."""
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, checkout, cwd=folder)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_source_and_data_file_and_nothing_else(wheel, checkout):
    files = {path for name in ("fedwitness", *FOLDERS) for path in (checkout / name).rglob("*") if path.is_file()}
    expected = {"fedwitness/" + str(path.relative_to(checkout)).removeprefix("fedwitness/") for path in files}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


@pytest.fixture
def git_url(checkout):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    call("git", "init", "-q", cwd=checkout)
    call("git", "add", "fedwitness", *FOLDERS, "setup.cfg", "pyproject.toml", "README.md", cwd=checkout)
    call(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.org",
        "commit",
        "-qm",
        "All",
        cwd=checkout,
    )
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_an_install_runs_the_demo_beside_a_users_own_attacks_py(request, source, tmp_path):
    environment, work = tmp_path / "env", tmp_path / "work"
    call(sys.executable, "-m", "venv", "--without-pip", environment)
    python = environment / "bin" / "python"
    packages = Path(call(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    options = "--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"
    call(python, "-m", "pip", "install", *options, request.getfixturevalue(source), cwd=tmp_path)

    for name in FOLDERS:
        write(work / f"{name}.py", "raise SystemExit('the user\\'s file was imported')")
    assert str(packages) in call(python, "-c", "import fedwitness.attacks as a; print(a.__file__)", cwd=work)
    command = [environment / "bin" / "fedwitness"] if source == "wheel" else [python, "-m", "fedwitness"]
    assert "Verdict: valid" in call(*command, "demo", "--out", "run", cwd=work)
    assert read_json(work / "run" / "summary.json")["accuracy"] >= 0.85
