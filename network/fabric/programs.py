"""Finds Fabric's two programs, or installs them from the official release."""

import hashlib
import http.client
import json
import os
import platform
import re
import shutil
import subprocess
import tarfile
import tempfile
import urllib.request
from pathlib import Path
from typing import IO, Any

import platformdirs

from .basics import VERSION, BadNetwork, NetworkError

NAMES = ("peer", "orderer")
SETTING = "FEDWITNESS_FABRIC"
DOWNLOADS = "https://github.com/hyperledger/fabric/releases/download"
RELEASES = "https://api.github.com/repos/hyperledger/fabric/releases/tags"
MAX_BYTES = 2**30

_MACHINES = {"x86_64": "amd64", "aarch64": "arm64"}


def installed_folder() -> Path:
    """Return the folder into which `install` puts the programs."""
    return Path(os.environ.get("FEDWITNESS_CACHE") or platformdirs.user_cache_dir("fedwitness")) / "fabric"


def find_programs(folder: str | None = None) -> dict[str, str]:
    """Return the paths of `peer` and `orderer`.

    It looks in `folder` or FEDWITNESS_FABRIC if either is given. Otherwise it looks on PATH, and then where `install`
    puts them.
    """
    named = folder or os.environ.get(SETTING)
    places = [named, os.path.join(named, "bin")] if named else [os.environ.get("PATH", ""), str(installed_folder())]
    for place in places:
        found = {name: os.path.abspath(path) for name in NAMES if (path := shutil.which(name, path=place))}
        if len(found) == len(NAMES):
            _require_supported(found["peer"])
            return found
    raise BadNetwork(
        f"Fabric's programs peer and orderer are not {f'in {named}' if named else 'on PATH'}. "
        f"Run `fedwitness network install`, or set {SETTING} to the folder that holds them."
    )


def _require_supported(peer: str) -> None:
    try:
        said = subprocess.run([peer, "version"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BadNetwork(f"cannot run {peer}: {error}") from None
    # A build from source may have no number, and then there is nothing to go by.
    version = re.search(r"^ Version: v?(\d+)\.(\d+)", said, re.MULTILINE)
    if version and (int(version[1]), int(version[2])) < (2, 5):
        raise BadNetwork(f"{peer} is Fabric {version[1]}.{version[2]}, and 2.5 or later is needed")


def install(version: str = VERSION, sha256: str | None = None) -> Path:
    """Download a release of Fabric, unpack its two programs, and return their folder.

    Nothing is unpacked unless the archive has the digest `sha256` or, with none given, the one that its release
    lists.
    """
    if not re.fullmatch(r"\d+\.\d+\.\d+", version):
        raise BadNetwork(f"{version!r} is not a version such as {VERSION}")
    if sha256 is not None and not re.fullmatch(r"(sha256:)?[0-9a-fA-F]{64}", sha256):
        raise BadNetwork("a SHA-256 is 64 hexadecimal digits")
    system, machine = platform.system().lower(), _MACHINES.get(platform.machine(), platform.machine())
    name, target = f"hyperledger-fabric-{system}-{machine}-{version}.tar.gz", installed_folder()
    try:
        expected = (sha256 or _published_digest(version, name)).removeprefix("sha256:").lower()
        target.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=target) as archive:
            if (found := _download(f"{DOWNLOADS}/v{version}/{name}", archive)) != expected:
                raise NetworkError(f"{name} has the SHA-256 {found}, not {expected}. Nothing was installed.")
            _unpack(archive, target)
    except (OSError, http.client.HTTPException, tarfile.TarError, KeyError, ValueError) as error:
        raise NetworkError(f"cannot install {name}: {error}") from None
    return target


def _published_digest(version: str, name: str) -> str:
    with urllib.request.urlopen(f"{RELEASES}/v{version}", timeout=30) as response:
        assets: list[dict[str, Any]] = json.loads(response.read(2**22))["assets"]
    digests = {asset["name"]: asset.get("digest") for asset in assets}
    if name not in digests:
        raise BadNetwork(f"release {version} of Fabric has no {name}")
    if not str(digests[name]).startswith("sha256:"):
        raise BadNetwork(f"release {version} of Fabric lists no checksum for {name}. Give one with --sha256.")
    return str(digests[name])


def _download(url: str, file: IO[bytes]) -> str:
    digest = hashlib.sha256()
    with urllib.request.urlopen(url, timeout=30) as response:
        while piece := response.read(2**20):
            digest.update(piece)
            if file.write(piece) and file.tell() > MAX_BYTES:
                raise NetworkError(f"{url} sends more than {MAX_BYTES} bytes")
    file.seek(0)
    return digest.hexdigest()


def _unpack(file: IO[bytes], target: Path) -> None:
    """Unpack the two programs. They are read by name, so that no path in the archive is ever used."""
    with tarfile.open(fileobj=file) as archive, tempfile.TemporaryDirectory(dir=target) as drafts:
        members = {os.path.normpath(member.name): member for member in archive if member.isfile()}
        for name in NAMES:
            content = archive.extractfile(members[f"bin/{name}"])
            assert content
            with Path(drafts, name).open("wb") as program:
                shutil.copyfileobj(content, program)
            Path(drafts, name).chmod(0o755)
        for name in NAMES:
            Path(drafts, name).replace(target / name)
