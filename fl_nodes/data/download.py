"""Downloads a file once, checks it, and only then gives it its name."""

import hashlib
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from html.parser import HTMLParser
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urljoin

import platformdirs

from .samples import DataError

if TYPE_CHECKING:
    from requests import Response

MAX_DOWNLOAD_BYTES = 2**30
_PIECE_BYTES = 2**18
_SILENT_SECONDS = 30

# (file name, bytes so far, bytes in all if known)
Progress = Callable[[str, int, int | None], None]


def cache_folder() -> Path:
    return Path(os.environ.get("FEDWITNESS_CACHE") or platformdirs.user_cache_dir("fedwitness"))


def download_once(url: str, md5: str, target: Path, progress: Progress) -> None:
    """Download `url` to `target`, unless that is there. MD5 is the checksum that these data sets publish."""
    from urllib3.exceptions import HTTPError

    if target.is_file() and _md5(target) == md5:
        return
    partial = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _opened(url) as response, partial.open("wb") as file:
            length = response.headers.get("Content-Length", "")
            total = int(length) if length.isdecimal() else None
            # Raw, since some servers call a .gz file's own packing an encoding, and the MD5 is of the packed file.
            for piece in response.raw.stream(_PIECE_BYTES, decode_content=False):
                file.write(piece)
                if file.tell() > MAX_DOWNLOAD_BYTES:
                    raise DataError("data.path", f"{url} sends more than {MAX_DOWNLOAD_BYTES} bytes")
                progress(target.name, file.tell(), total)
        if (found := _md5(partial)) != md5:
            raise DataError("data.path", f"{url} has MD5 {found}, not {md5}; name a folder that holds the files")
        partial.replace(target)
    except (OSError, HTTPError) as error:
        raise DataError("data.path", f"cannot download {url} ({error}); name a folder that holds the files") from None
    finally:
        if partial.exists():
            partial.unlink()


@contextmanager
def _opened(url: str) -> Iterator["Response"]:
    """Open the response that holds the file. Google Drive first sends a page that asks to confirm a large download."""
    import requests

    with requests.Session() as session:
        session.headers["Accept-Encoding"] = "identity"
        address, fields = url, dict[str, str]()
        for _ in range(2):
            with session.get(address, params=fields, stream=True, timeout=_SILENT_SECONDS) as response:
                response.raise_for_status()
                if not response.headers.get("Content-Type", "").startswith("text/html"):
                    yield response
                    return
                form = _DownloadForm()
                form.feed(response.raw.read(_PIECE_BYTES, decode_content=True).decode(errors="replace"))
                if form.action is None:
                    break
                address, fields = urljoin(response.url, form.action), form.fields
    raise OSError("it sends a web page in place of the file, as Google Drive does past a file's daily quota")


class _DownloadForm(HTMLParser):
    """Finds the address and the hidden fields of the form on Google Drive's confirmation page."""

    def __init__(self) -> None:
        super().__init__()
        self.action: str | None = None
        self.fields: dict[str, str] = {}
        self._is_inside = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        given = {name: value or "" for name, value in attrs}
        if tag == "form":
            self._is_inside = given.get("id") == "download-form"
            self.action = given.get("action", "") if self._is_inside else self.action
        elif tag == "input" and self._is_inside and given.get("type") == "hidden" and "name" in given:
            self.fields[given["name"]] = given.get("value", "")


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
