"""Downloads a file once, checks it, and only then gives it its name."""

import hashlib
import http.client
import os
import secrets
import urllib.request
from collections.abc import Callable
from pathlib import Path

import platformdirs

from .samples import DataError

MAX_DOWNLOAD_BYTES = 2**30

# (file name, bytes so far, bytes in all if known)
Progress = Callable[[str, int, int | None], None]


def cache_folder() -> Path:
    return Path(os.environ.get("FEDWITNESS_CACHE") or platformdirs.user_cache_dir("fedwitness"))


def download_once(url: str, md5: str, target: Path, progress: Progress) -> None:
    """MD5 is the checksum that these data sets' keepers publish."""
    if target.is_file() and _md5(target) == md5:
        return
    partial = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with urllib.request.urlopen(url, timeout=30) as response, partial.open("wb") as file:
            total = response.length
            while piece := response.read(2**18):
                file.write(piece)
                if file.tell() > MAX_DOWNLOAD_BYTES:
                    raise DataError("data.path", f"{url} sends more than {MAX_DOWNLOAD_BYTES} bytes")
                progress(target.name, file.tell(), total)
        if (found := _md5(partial)) != md5:
            raise DataError("data.path", f"{url} has MD5 {found}, not {md5}; name a folder that holds the files")
        partial.replace(target)
    except (OSError, http.client.HTTPException) as error:
        raise DataError("data.path", f"cannot download {url} ({error}); name a folder that holds the files") from None
    finally:
        if partial.exists():
            partial.unlink()


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
