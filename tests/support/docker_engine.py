"""A stand-in for Docker's engine, on a socket of its own. A container is a plain process, started as it was asked."""

import json
import os
import re
import secrets
import signal
import socketserver
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, unquote, urlsplit


class Engine(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True

    def __init__(self, path, programs):
        super().__init__(str(path), _Handler)
        self.programs, self.images, self.asked, self.processes = programs, set(), {}, {}

    def running(self):
        return [key for key, process in list(self.processes.items()) if process.poll() is None]

    def answer(self, method, path, query, body):
        match method, *path.strip("/").split("/", 1):
            case "GET", "version":
                return 200, {"ApiVersion": "1.47"}
            case "POST", "images", "create":
                self.images.add(f"{query['fromImage'][0]}:{query['tag'][0]}")
                return 200, {}
            case "GET", "images", rest if rest.removesuffix("/json") in self.images:
                return 200, {"Id": "sha256:" + "0" * 64}
            case "GET", "images", _:
                return 404, {"message": "No such image"}
            case "POST", "containers", "create" if body["Image"] in self.images:
                self.asked[key := secrets.token_hex(32)] = body
                return 201, {"Id": key}
            case "GET", "containers", "json":
                name, value = json.loads(query["filters"][0])["label"][0].split("=")
                return 200, [{"Id": key} for key in self.running() if self.asked[key]["Labels"].get(name) == value]
            case _, "containers", rest:
                return self._about_one(*rest.split("/"), query)
        return 500, {"message": f"the stand-in does not know {method} {path}"}

    def _about_one(self, key, action, query):
        asked, process = self.asked[key], self.processes.get(key)
        if process and process.poll() is not None:
            return 404, {"message": "No such container"}
        if action == "start":
            environment = dict(entry.split("=", 1) for entry in asked["Env"]) | {
                "PATH": f"{self.programs}:/usr/bin:/bin"
            }
            self.processes[key] = subprocess.Popen(asked["Cmd"], cwd=asked["WorkingDir"], env=environment)
        elif action == "kill":
            process.send_signal(signal.Signals[query["signal"][0]])
        return 200, {"Id": key, "State": {"Pid": process.pid if process else 0}}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = re.sub(r"^/v[\d.]+/", "/", unquote(url.path))
        status, reply = self.server.answer(self.command, path, parse_qs(url.query), body and json.loads(body))
        self.send_response(status)
        self.send_header("Content-Length", str(len(content := json.dumps(reply).encode())))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def docker_engine(folder, programs, monkeypatch):
    for name in [name for name in os.environ if name.startswith("DOCKER_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("DOCKER_CONFIG", str(folder))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{folder / 'engine'}")
    with Engine(folder / "engine", programs) as engine:
        threading.Thread(target=engine.serve_forever, daemon=True).start()
        try:
            yield engine
        finally:
            engine.shutdown()
            for process in engine.processes.values():
                process.kill()
                process.wait()
