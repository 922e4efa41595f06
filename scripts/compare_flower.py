"""Runs Flower apps in Flower's own simulation and in fedwitness, and compares their final weights.

Usage: python scripts/compare_flower.py FOLDER_WITH_FLOWERS_SOURCE [APP...]
It needs Linux, and flwr[simulation] beside fedwitness. e2e-jax also needs JAX and scikit-learn.
Ray listens on every address, so all of it runs in a network namespace that has only loopback.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

import fedwitness
from fedwitness.flower.project import FILE, Project

CLIENTS, TOLERANCE = 4, 1e-6
OWN = Path(__file__).resolve().parents[1] / "examples" / "flower"
# Each app's folder and, if it draws from NumPy's generator without seeding it, its libraries, which may draw too.
APPS = {
    "quickstart-numpy": ("examples/quickstart-numpy", "numpy"),
    "e2e-bare": ("framework/e2e/e2e-bare", None),
    "e2e-jax": ("framework/e2e/e2e-jax", "jax, sklearn.datasets, sklearn.model_selection"),
    "digits": (OWN, None),
}
QUIET = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "RAY_USAGE_STATS_ENABLED": "0"}
# Both sides run such an app inside this one, which makes it deterministic.
SEEDED = """
import {libraries}
import numpy as np
from flwr.clientapp import ClientApp

np.random.seed(0)
from {module} import {name} as inner


class Seeded(ClientApp):
    def __call__(self, message, context):
        round_id = message.content.get("config", {{}}).get("server-round", 0)
        np.random.seed([context.node_config["partition-id"], round_id])
        return inner(message, context)


app = Seeded()
"""


def prepared(source: Path, folder: Path, libraries: str | None) -> Path:
    shutil.copytree(source, folder)
    if libraries:
        reference = Project.read(str(folder)).client_app
        module, _, name = reference.partition(":")
        (folder / "seeded.py").write_text(SEEDED.format(module=module, name=name, libraries=libraries))
        (folder / FILE).write_text((folder / FILE).read_text().replace(f'"{reference}"', '"seeded:app"'))
    return folder


def simulate(folder: str) -> None:
    """Run the app in Flower's simulation, and save the last arrays that its strategy gave as flower.npz."""
    from flwr.app import Context
    from flwr.clientapp import ClientApp
    from flwr.common import parameters_to_ndarrays
    from flwr.server.strategy import FedAvg as LegacyFedAvg
    from flwr.serverapp import ServerApp
    from flwr.serverapp.strategy import FedAvg
    from flwr.simulation import run_simulation

    project = Project.read(folder)
    run_config, server_app, client_app = project.run_config, project.server_app, project.client_app

    def call(reference: str, first: Any, context: Any) -> Any:
        module, _, name = reference.partition(":")
        # `run_simulation` gives no run config.
        context = Context(context.run_id, context.node_id, context.node_config, context.state, run_config)
        return attrgetter(name)(import_module(module))(first, context)

    def record(kind: type, method: str, arrays_of: Callable[[Any], list[Any]]) -> None:
        def recording(*args: Any, original: Any = getattr(kind, method), **options: Any) -> Any:  # noqa: B008
            result = original(*args, **options)
            np.savez(Path(folder, "flower.npz"), *arrays_of(result[0]))
            return result

        setattr(kind, method, recording)

    class Client(ClientApp):
        def __call__(self, message: Any, context: Any) -> Any:
            return call(client_app, message, context)

    record(FedAvg, "aggregate_train", lambda arrays: arrays.to_numpy_ndarrays())
    record(LegacyFedAvg, "aggregate_fit", parameters_to_ndarrays)
    server = ServerApp()
    server.main()(lambda grid, context: call(server_app, grid, context))
    backend = {"client_resources": {"num_cpus": 1}, "init_args": {"num_cpus": 1, "include_dashboard": False}}
    run_simulation(server, Client(), CLIENTS, backend_config=backend)


def compare(name: str, folder: Path) -> bool:
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, Path(__file__).resolve(), "--simulate", folder]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode or not (folder / "flower.npz").exists():
        sys.exit(f"Flower's simulation of {name} failed:\n{done.stderr[-3000:]}")
    settings = {"clients.count": CLIENTS}
    honest = fedwitness.run(folder, folder / "honest", settings)
    cheated = fedwitness.run(folder, folder / "cheated", settings | {"attacks": ["replace-global"]})
    assert honest.audit and cheated.audit
    pairs = zip(fedwitness.load_model(honest).values(), np.load(folder / "flower.npz").values(), strict=True)
    gap = max(float(np.abs(ours - theirs).max()) for ours, theirs in pairs)
    proven = sorted({f"{f.code} by {f.node_id}" for f in cheated.audit.findings if f.kind == "proof"})
    suspected = sorted({f.code for f in honest.audit.findings})
    print(f"{name}: largest difference {gap:.2g}; audit {honest.audit.verdict} {suspected}; cheating gives {proven}")
    return gap <= TOLERANCE and honest.audit.verdict == "valid" and bool(proven)


def main(source: str, *names: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        results = [
            compare(name, prepared(Path(source, APPS[name][0]), Path(scratch, name), APPS[name][1]))
            for name in names or APPS
        ]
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
