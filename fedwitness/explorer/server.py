"""Serves a folder's live page on loopback, from a thread."""

import os
import socket
import threading
from pathlib import Path
from typing import Any, Self

from werkzeug.serving import WSGIRequestHandler, make_server

from ..errors import InputError
from ..runs.folder import RunFolder
from ..sweeps.plan_file import PLAN_FILE
from .app import create_app
from .run_source import AuditOptions, RunSource
from .sweep_source import SweepSource

_HOST = "127.0.0.1"


class _QuietHandler(WSGIRequestHandler):
    timeout = 60

    def log(self, type: str, message: str, *args: Any) -> None:
        """Log no request, since a page asks twice a second."""


class Explorer:
    """A live page that is being served at `url`. Use it in a `with` block, or call `close`."""

    def __init__(self, folder: Path, port: int, options: AuditOptions) -> None:
        if type(port) is not int or not 0 <= port <= 65535:
            raise InputError(f"the port must be a number from 1 to 65535, or 0 for a free one, not {port!r:.20}")
        is_sweep = (folder / PLAN_FILE).exists()
        if is_sweep and options != AuditOptions():
            raise InputError(f"{folder} is a sweep. --checkpoint, --rule and --secret are for one run.")
        options.check()
        self._source = SweepSource(folder) if is_sweep else RunSource(RunFolder(folder), options)
        self._lock = threading.Lock()
        #: Set once a browser has looked at something that is still running.
        self.has_met_a_run = threading.Event()
        try:
            listener = socket.create_server((_HOST, port))
        except OSError as error:
            self._source.close()
            why = os.strerror(error.errno or 0)
            raise InputError(f"cannot listen on {_HOST}:{port}: {why}. Choose another --port, or none.") from None
        with listener:
            self.url = f"http://{_HOST}:{listener.getsockname()[1]}/"
            app = create_app(self._source, self._lock, self.has_met_a_run)
            self._server = make_server(_HOST, 0, app, True, request_handler=_QuietHandler, fd=listener.fileno())
        self._thread = threading.Thread(target=self._server.serve_forever, name="explore", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Block until `close` is called, or Ctrl-C is pressed."""
        self._thread.join()

    def close(self) -> None:
        """Stop serving."""
        self._server.shutdown()
        self._thread.join()
        with self._lock:
            self._source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Explorer at {self.url}>"
