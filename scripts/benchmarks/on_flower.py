"""Follows a plan in Flower's simulation: on_flower.py PLAN RESULTS"""

import os
import sys

from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.simulation import run_simulation
from plan import Plan


def simulate(server_app: ServerApp, client_app: ClientApp, clients: int) -> None:
    """Run Flower's simulation, with a Ray actor for each core."""
    ray = {"num_cpus": len(os.sched_getaffinity(0)), "include_dashboard": False, "log_to_driver": False}
    backend = {"client_resources": {"num_cpus": 1, "num_gpus": 0}, "init_args": ray}
    run_simulation(server_app, client_app, clients, backend_config=backend)


if __name__ == "__main__":
    os.environ.update(BENCHMARK_PLAN=sys.argv[1], BENCHMARK_RESULTS=sys.argv[2], BENCHMARK_POLL_SECONDS="0.01")
    # Not defined in this file, or Ray would pickle their code anew for each message.
    from flower_apps import client_app, server_app

    simulate(server_app, client_app, Plan.read(sys.argv[1]).clients)
