"""The Flask application. No route opens a file by a name from the request: all are looked up in what was read."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from flask import Flask, Response, abort, request
from werkzeug.exceptions import HTTPException

from ..errors import FedwitnessError
from ..reporting.pages import content_policy
from .pacing import Pacer
from .run_source import RunSource
from .sweep_source import SweepSource

# When the browser is to ask again, in milliseconds: while work waits, while a run is live, and otherwise.
_AT_ONCE, _SOON, _LATER = 50, 500, 2000
_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_NOTHING = "default-src 'none'; frame-ancestors 'none'; sandbox"


def create_app(top: RunSource | SweepSource, lock: threading.Lock, has_met_a_run: threading.Event) -> Flask:
    """Return the application that serves a run, or a sweep with each run under its name. `lock` guards `top`."""
    app, pacer = Flask(__name__, static_folder=None), Pacer()
    # Another site's page could otherwise point a name of its own at this address, and read the answers.
    app.config["TRUSTED_HOSTS"] = ["127.0.0.1", "localhost"]

    @contextmanager
    def opened(run: str | None) -> Iterator[RunSource | SweepSource]:
        with lock, pacer.charging():
            source = top if run is None else top.run(run) if isinstance(top, SweepSource) else None
            yield source or abort(404)

    def advance(source: RunSource | SweepSource) -> int:
        """Do the work that is due and allowed, and return when to ask again."""
        is_running = source.is_running()
        if is_slowing := is_running or (source is not top and top.is_running()):
            has_met_a_run.set()
        else:
            pacer.forgive()
        if (seconds := pacer.allowance()) <= 0:
            return _SOON
        has_more = source.advance(seconds, is_running)
        return _SOON if is_slowing else _AT_ONCE if has_more else _LATER

    @app.get("/")
    @app.get("/<run>/report.html")
    def page(run: str | None = None) -> Response:
        with opened(run) as source:
            advance(source)
            policy = f"{content_policy(source.scripts, is_live=True)}; frame-ancestors 'none'"
            html = source.html().encode(errors="backslashreplace")
            return Response(html, headers={"Content-Security-Policy": policy}, mimetype="text/html")

    @app.get("/news")
    @app.get("/<run>/news")
    def news(run: str | None = None) -> Response:
        with opened(run) as source:
            wait = advance(source)
            after = request.args.get("after", 0, int) if request.args.get("edition") == source.edition else 0
            version, items = source.news(after)
            body = f'{{"edition":"{source.edition}","version":{version},"wait":{wait},"items":{items}}}'
            return Response(body, mimetype="application/json")

    @app.get("/records/<int:chunk>")
    @app.get("/<run>/records/<int:chunk>")
    def records(chunk: int, run: str | None = None) -> Response:
        with opened(run) as source:
            is_current = request.args.get("edition") == source.edition
            if not (isinstance(source, RunSource) and is_current and chunk < len(source.page.data.chunks)):
                abort(404)
            packed = source.page.data.chunks[chunk].packed()
            return Response(packed, headers={"Content-Encoding": "gzip"}, mimetype="text/plain")

    @app.get("/plots/<task>/<name>.svg")
    @app.get("/<run>/plots/<task>/<name>.svg")
    def plot(task: str, name: str, run: str | None = None) -> Response:
        with opened(run) as source:
            plots = source.page.plots.get(task, []) if isinstance(source, RunSource) else []
            found = next((plot for plot in plots if plot.name == name), None) or abort(404)
            policy = f"style-src 'unsafe-inline'; {_NOTHING}"
            return Response(found.render("svg"), headers={"Content-Security-Policy": policy}, mimetype="image/svg+xml")

    @app.errorhandler(FedwitnessError)
    @app.errorhandler(OSError)
    def cannot_read(error: Exception) -> Response:
        return Response(f"The folder cannot be shown now: {error}", 503, mimetype="text/plain")

    @app.errorhandler(HTTPException)
    def refused(error: HTTPException) -> Response:
        return Response(f"{error.name}: {error.description}", error.code, mimetype="text/plain")

    @app.after_request
    def guarded(response: Response) -> Response:
        response.headers.update(_HEADERS)
        response.headers.setdefault("Content-Security-Policy", _NOTHING)
        return response

    return app
