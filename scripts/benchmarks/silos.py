"""A deployed task, with each role in a process of its own, against Flower's deployment runtime with TLS."""

import json
import shutil
import socket
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from contest import Contest
from measuring import (
    FEDWITNESS,
    Failed,
    Job,
    Timing,
    emptied,
    require_no_exclusions,
    run_command,
    seconds_of,
    time_rounds,
    time_server,
)
from peers import Peers, export_plan
from plan import Plan, Results
from tables import Tables
from workloads import HERE, Settings, mlp_with

# Two, so that each has a core. Flower starts a process for each message, and more of those would queue.
SILOS, ROUNDS = 2, 4
LOOPBACK = "127.0.0.1"
# Polls take processor time from the clients. The wait for replies is hidden in the 3 s that a SuperNode then sleeps.
_TASK_POLL_SECONDS, _REPLY_POLL_SECONDS = 0.1, 0.25

_FLOWER_APP = """
[project]
name = "benchmark"
version = "1.0.0"

[tool.flwr.app]
publisher = "fedwitness"
components = {serverapp = "flower_apps:server_app", clientapp = "flower_apps:client_app"}
"""


def deployed(data: str, peers: Peers, repeats: int, flower_repeats: int, tables: Tables, scratch: Path) -> None:
    """A simulated run gives the plan, and both deployments must reach its model."""
    settings = mlp_with(data, rounds=ROUNDS, count=SILOS, per_round=SILOS, samples=600)
    seconds_of(run_command(settings, run := scratch / "run"))
    plan = export_plan(run, scratch / "plan")

    def ours() -> Timing:
        timing = time_silos(settings, folder := emptied(scratch / "silos"))
        if _final_model(folder / "server") != _final_model(run):
            raise Failed("the silos did not reach the model of the simulated run")
        return timing

    def flower(plan: Plan, results: Results) -> Timing:
        return time_flower(peers, plan, results, emptied(scratch / "flower"))

    contest = Contest("deployed", tables, scratch, times_whole_run=False)
    contest.take_turns(ours, lambda: plan, {"flower": (flower, flower_repeats)}, repeats)


def time_silos(settings: Settings, folder: Path, *, is_secure: bool = False, audits: bool = True) -> Timing:
    """Run a scenario with `fedwitness serve`. With `audits`, each silo checks the rounds, as it does by default."""
    count = settings["clients"]["count"]
    gateway, server, *clients = (f"{LOOPBACK}:{port}" for port in _free_ports(2 + count))
    shared = {key: settings[key] for key in ("data", "model")} | {"gateway": gateway, "secure_aggregation": is_secure}

    def config(name: str, values: dict[str, Any]) -> Path:
        (file := folder / f"{name}.yaml").write_text(json.dumps(values))
        return file

    task = {"rounds": settings["rounds"], "clients": {"count": count}}
    whole_data = {key: value for key, value in settings["data"].items() if key != "samples_per_client"}
    owner = config("server", shared | task | {"address": server, "data": whole_data})
    roles = [("gateway", config("gateway", {"address": gateway}))]
    for number, address in enumerate(clients):
        own = {"name": f"client-{number}", "address": address, "share": {"number": number, "of": count}}
        roles.append(("client", config(own["name"], shared | own | {"audit": audits})))
    for role in roles:
        seconds_of([*FEDWITNESS, "silo", "request", *role])
    seconds_of([*FEDWITNESS, "silo", "admit", owner, *folder.glob("*.request")])
    with ExitStack() as others:
        for role in roles:
            others.enter_context(Job([*FEDWITNESS, "serve", *role]))
        timing = time_server([*FEDWITNESS, "serve", "server", owner], folder / "server", settings["rounds"])
    require_no_exclusions(folder / "server")
    return timing


def time_flower(peers: Peers, plan: Plan, results: Results, folder: Path) -> Timing:
    """Run a plan on a SuperLink and a SuperNode for each client, all on loopback."""
    link, *nodes = _free_ports(1 + plan.clients)
    certificate, key = _make_certificate(folder)
    app = emptied(folder / "app")
    (app / "pyproject.toml").write_text(_FLOWER_APP)
    for name in "flower_apps.py", "peer_training.py", "plan.py":
        shutil.copy(HERE / name, app)
    connection = f'[superlink.benchmark]\naddress = "{LOOPBACK}:{link}"\nroot-certificates = "{certificate}"\n'
    (emptied(folder / "owner") / "config.toml").write_text(connection)

    def program(name: str, home: str) -> list[object]:
        variables = {
            "FLWR_HOME": folder / home,
            "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": _TASK_POLL_SECONDS if name == "flower-supernode" else 1,
            "BENCHMARK_POLL_SECONDS": _REPLY_POLL_SECONDS,
            "BENCHMARK_PLAN": plan.folder,
            "BENCHMARK_RESULTS": results.folder,
        }
        return list(peers.program(name, *(f"{variable}={value}" for variable, value in variables.items())))

    tls = "--ssl-certfile", certificate, "--ssl-keyfile", key, "--ssl-ca-certfile", certificate
    to_link = "--superlink", f"{LOOPBACK}:{link}", "--root-certificates", certificate
    commands = {link: [*program("flower-superlink", "link"), *tls, "--disable-runtime-dependency-installation"]}
    commands |= {port: [*program("flower-supernode", f"node-{port}"), *to_link] for port in nodes}
    with ExitStack() as others:
        for port, command in commands.items():
            job = others.enter_context(Job([*command, "--host", LOOPBACK, "--port", port]))
            while not _is_listening(port):
                if not job.is_running:
                    raise job.failure("ended before it listened")
                time.sleep(0.1)
        start = [*program("flwr", "owner"), "run", app, "benchmark", "--stream"]
        return time_rounds(start, results.rounds_file, results.rounds)


def _make_certificate(folder: Path) -> tuple[Path, Path]:
    certificate, key = folder / "link.pem", folder / "link.key"
    subject = "-subj", "/CN=benchmark", "-addext", f"subjectAltName=IP:{LOOPBACK}"
    new_key = "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", key
    seconds_of(["openssl", "req", "-x509", *subject, *new_key, "-out", certificate])
    return certificate, key


def _free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def _final_model(run: Path) -> str:
    return json.loads((run / "summary.json").read_text())["final_model"]
