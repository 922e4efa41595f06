"""Runs Flower apps in Flower's own simulation and in fedwitness, and compares their weights and their metrics.

Usage: python scripts/compare_flower.py FOLDER_WITH_FLOWERS_SOURCE [APP...]
An APP is a name from this script's table, or the folder of an app in which all clients train and evaluate.
It needs Linux, and flwr[simulation] and the apps' dependencies beside fedwitness.
Ray listens on every address, so all of it runs in a network namespace that has only loopback.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

import fedwitness
from fedwitness.fl_nodes.randomness import generator, seed_libraries
from fedwitness.flower.project import Project

SCRIPT = str(Path(__file__).resolve())
CLIENTS, SEED, TOLERANCE = 4, 0, 1e-6
# Flower draws its cohorts in its own way, so all clients take part.
CONFIG = {"num-server-rounds": 3, "fraction-train": 1.0, "fraction-fit": 1.0, "fraction-evaluate": 1.0}
# Each app's folder, and what it would download.
APPS: dict[str, tuple[str | Path, list[str]]] = {
    "quickstart-numpy": ("examples/quickstart-numpy", []),
    "quickstart-pytorch": ("examples/quickstart-pytorch", ["uoft-cs/cifar10"]),
    "quickstart-tensorflow": ("examples/quickstart-tensorflow", ["uoft-cs/cifar10"]),
    "quickstart-sklearn": ("examples/quickstart-sklearn", ["hitorilabs/iris"]),
    "quickstart-huggingface": (
        "examples/quickstart-huggingface",
        ["stanfordnlp/imdb", "prajjwal1/bert-tiny", "accuracy"],
    ),
    "fl-tabular": ("examples/fl-tabular", ["scikit-learn/adult-census-income"]),
    "opacus": ("examples/opacus", ["uoft-cs/cifar10"]),
    "e2e-bare": ("framework/e2e/e2e-bare", []),
    "e2e-jax": ("framework/e2e/e2e-jax", []),
    "digits": (Path(__file__).resolve().parents[1] / "examples" / "flower", []),
}
# Flower sums in float32, in the order of arrival. These apps' training magnifies that rounding after round 1.
DRIFTING = {"quickstart-tensorflow": 1e-2}
QUIET = {
    **dict.fromkeys(("FLWR_TELEMETRY_ENABLED", "RAY_USAGE_STATS_ENABLED"), "0"),
    **dict.fromkeys(("FLWR_DISABLE_UPDATE_CHECK", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE"), "1"),
}


def config_of(folder: Path) -> dict[str, Any]:
    return {key: value for key, value in CONFIG.items() if key in Project.read(str(folder)).run_config}


def seed(round_id: int, node: str, purpose: str) -> None:
    """Seed the libraries as fedwitness does, so that both sides shuffle and initialise alike."""
    seed_libraries(generator(SEED, round_id, node, f"libraries/flower/{purpose}"))


def load(reference: str) -> Any:
    module, _, name = reference.partition(":")
    import_module("torch")
    seed(0, "server", "import")
    return attrgetter(name)(import_module(module))


def simulate(folder: str) -> None:
    """Run the app in Flower's simulation. Save each round's arrays as flower-N.npz, and the metrics as flower.json."""
    from flwr.app import Context
    from flwr.clientapp import ClientApp
    from flwr.common import parameters_to_ndarrays
    from flwr.server import Server
    from flwr.server.workflow import DefaultWorkflow
    from flwr.serverapp import ServerApp
    from flwr.serverapp.strategy import Strategy
    from flwr.simulation import run_simulation

    project = Project.read(folder, config_of(Path(folder)))

    def configured(context: Any) -> Any:  # `run_simulation` gives no run config.
        return Context(context.run_id, context.node_id, context.node_config, context.state, project.run_config)

    def record(strategy: Any, method: str, arrays_of: Callable[[Any], list[Any]]) -> None:
        def recording(round_id: int, *args: Any, original: Any = getattr(strategy, method)) -> Any:  # noqa: B008
            result = original(round_id, *args)
            np.savez(Path(folder, f"flower-{round_id}.npz"), *arrays_of(result[0]))
            return result

        setattr(strategy, method, recording)

    def save(on_server: list[tuple[int, str, Any]], on_clients: list[tuple[int, str, Any]]) -> None:
        cells = [(r, name if name in ("loss", "accuracy") else f"server_{name}", v) for r, name, v in on_server if r]
        cells += [(r, f"clients_{name}", value) for r, name, value in on_clients]
        numbers = [cell for cell in cells if not isinstance(cell[2], list | str | bool)]
        Path(folder, "flower.json").write_text(json.dumps(numbers, default=float))

    def start(strategy: Any, *args: Any, original: Any = Strategy.start, **options: Any) -> Any:
        def cells(rounds: Mapping[int, Any]) -> list[tuple[int, str, Any]]:
            return [(r, name, value) for r, figures in rounds.items() for name, value in figures.items()]

        record(strategy, "aggregate_train", lambda arrays: arrays.to_numpy_ndarrays())
        result = original(strategy, *args, **options)
        on_server, on_clients = result.evaluate_metrics_serverapp, result.evaluate_metrics_clientapp
        save(cells(on_server), cells(on_clients))
        return result

    def save_history(history: Any) -> None:
        def cells(losses: Any, metrics: Mapping[str, Any]) -> list[tuple[int, str, Any]]:
            return [(r, name, value) for name, rounds in {**metrics, "loss": losses}.items() for r, value in rounds]

        on_server = cells(history.losses_centralized, history.metrics_centralized)
        save(on_server, cells(history.losses_distributed, history.metrics_distributed))

    def fit(server: Any, *args: Any, original: Any = Server.fit, **options: Any) -> Any:
        record(server.strategy, "aggregate_fit", parameters_to_ndarrays)
        history, seconds = original(server, *args, **options)
        save_history(history)
        return history, seconds

    def work(workflow: Any, grid: Any, context: Any, original: Any = DefaultWorkflow.__call__) -> None:
        record(context.strategy, "aggregate_fit", parameters_to_ndarrays)
        original(workflow, grid, context)
        save_history(context.history)

    class Client(ClientApp):
        def __call__(self, message: Any, context: Any) -> Any:
            app, about = load(project.client_app), message.metadata
            round_id = message.content.get("config", {}).get("server-round") or int(about.group_id or 0)
            seed(round_id, str(context.node_config["partition-id"]), about.message_type)
            return app(message, configured(context))

    for kind, name, method in (Strategy, "start", start), (Server, "fit", fit), (DefaultWorkflow, "__call__", work):
        setattr(kind, name, method)
    server = ServerApp()
    server.main()(lambda grid, context: load(project.server_app)(grid, configured(context)))
    backend = {"client_resources": {"num_cpus": 1}, "init_args": {"num_cpus": 1, "include_dashboard": False}}
    run_simulation(server, Client(), CLIENTS, backend_config=backend)


def difference(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> float:
    return float(np.max([np.abs(a - b).max() for a, b in zip(ours.values(), theirs.values(), strict=True)]))


def compare(name: str, folder: Path) -> bool:
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    threads = dict.fromkeys(("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"), "1")
    command = [sys.executable, SCRIPT, "--simulate", str(folder)]
    started = time.monotonic()
    done = subprocess.run(command, env=os.environ | threads | {"PYTHONPATH": paths}, capture_output=True, text=True)
    if done.returncode or not (folder / "flower.json").exists():
        sys.exit(f"Flower's simulation of {name} failed:\n{done.stderr[-3000:]}")
    between = time.monotonic()
    settings = {"clients.count": CLIENTS, "seed": SEED, "workers": 1}
    settings |= {f"flower.config.{key}": value for key, value in config_of(folder).items()}
    honest = fedwitness.run(folder, folder / "honest", settings)
    seconds = f"{between - started:.0f} s in Flower and {time.monotonic() - between:.0f} s here"
    cheating = settings | {"rounds": 1, "attacks": ["replace-global"]}
    cheated = fedwitness.run(folder, folder / "cheated", cheating)
    assert honest.audit and cheated.audit
    cells, rows = json.loads((folder / "flower.json").read_text()), {row["round"]: row for row in honest.metrics}
    gaps = [difference(fedwitness.load_model(honest, r), np.load(folder / f"flower-{r}.npz")) for r in rows]
    metric_gap = float(np.max([abs(rows[r][column] - value) for r, column, value in cells], initial=0))
    proven = sorted({f"{f.code} by {f.node_id}" for f in cheated.audit.findings if f.kind == "proof"})
    suspected = sorted({f.code for f in honest.audit.findings if f.kind != "note"})
    print(
        f"{name}: the weights differ by {', '.join(f'{gap:.2g}' for gap in gaps)} after each round, "
        f"and {len(cells)} metrics by {metric_gap:.2g}; "
        f"audit {honest.audit.verdict} {suspected}; cheating gives {proven}; {seconds}",
        flush=True,
    )
    later = DRIFTING.get(name, TOLERANCE)
    is_same = gaps[0] <= TOLERANCE and all(gap <= later for gap in [*gaps, metric_gap])
    return is_same and honest.audit.verdict == "valid" and bool(proven)


def main(source: str, *names: str) -> None:
    from flower_inputs import write_inputs

    results = []
    for name in names or APPS:
        place, inputs = APPS.get(name, (Path(name).absolute(), []))
        with tempfile.TemporaryDirectory() as scratch:
            folder = shutil.copytree(Path(source, place), Path(scratch, "app"))
            write_inputs(folder, inputs)
            if name == "e2e-jax":  # It splits its data as it loads, from a generator that loading JAX draws on too.
                code = folder / "e2e_jax" / "jax_training.py"
                code.write_text(code.read_text().replace("split(X, y)", "split(X, y, random_state=0)"))
            with contextlib.chdir(folder):
                results.append(compare(name, folder))
    sys.exit(not all(results))


if __name__ == "__main__":
    os.environ.update(QUIET)
    if len(sys.argv) < 2 or sys.argv[1] in ("-h", "--help"):
        sys.exit(__doc__)
    if sys.argv[1] == "--simulate":
        simulate(sys.argv[2])
    elif sys.argv[1] == "--isolated":
        main(*sys.argv[2:])
    else:
        isolated = "unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"
        shell = "sh", "-c", 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && "$@"', "sh"
        os.execvp(isolated[0], [*isolated, *shell, sys.executable, __file__, "--isolated", *sys.argv[1:]])
