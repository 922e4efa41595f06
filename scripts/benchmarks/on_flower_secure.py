"""Repeats a plan's round 1 in Flower's simulation, plain or with SecAgg+: on_flower_secure.py PLAN RESULT SHARES...

There is a round for each of SHARES, and 0 stands for a plain one. Each round adds a line with its accuracy to RESULT.
"""

import sys
from typing import Any

import torch
from flwr.app import Context, Message
from flwr.client import Client, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.server.workflow.default_workflows import default_fit_workflow
from flwr.serverapp import Grid, ServerApp
from on_flower import simulate
from peer_training import Learner, learner_of

PLAN, RESULT, SHARES = sys.argv[1], sys.argv[2], list(map(int, sys.argv[3:]))
CLIENTS = learner_of(PLAN).plan.clients
# The default of fedwitness, and the cheapest for Flower.
THRESHOLD = 2

Arrays = list[Any]


def loaded(weights: Arrays) -> Learner:
    (learner := learner_of(PLAN)).load(map(torch.from_numpy, weights))
    return learner


def arrays_of(learner: Learner) -> Arrays:
    return [values.numpy() for values in learner.weights]


class Trainer(NumPyClient):
    def __init__(self, number: int) -> None:
        self.number = number

    def fit(self, parameters: Arrays, config: dict[str, Any]) -> tuple[Arrays, int, dict[str, Any]]:
        learner = loaded(parameters)
        learner.take_turn(1, turn := learner.plan.rounds[0][self.number])
        return arrays_of(learner), turn.samples, {}


def client_of(context: Context) -> Client:
    return Trainer(int(context.node_config["partition-id"])).to_client()


def secure_if_asked(message: Message, context: Context, call_next: Any) -> Message:
    if RECORD_KEY_CONFIGS in message.content.config_records:
        return secaggplus_mod(message, context, call_next)
    return call_next(message, context)


client_app, server_app = ClientApp(client_of, [secure_if_asked]), ServerApp()


@server_app.main()
def serve(grid: Grid, context: Context) -> None:
    torch.set_num_threads(2)  # The clients are idle while it scores a model.
    grid.pull_interval = 0.01  # By default it looks for replies only every 0.1 s.
    schedule, summed = iter(SHARES), []

    def fit(grid: Grid, context: Context) -> None:
        shares = next(schedule)
        (SecAggPlusWorkflow(shares, THRESHOLD) if shares else default_fit_workflow)(grid, context)

    def evaluate(round_id: int, weights: Arrays, config: dict[str, Any]) -> None:
        if summed != [CLIENTS] * round_id:
            raise RuntimeError(f"round {round_id} did not sum every client: {summed}")
        if round_id:
            accuracy, _ = loaded(weights).score().tolist()
            with open(RESULT, "a") as file:
                print(accuracy, file=file)

    strategy = FedAvg(
        min_fit_clients=CLIENTS,
        min_available_clients=CLIENTS,
        initial_parameters=ndarrays_to_parameters(arrays_of(learner_of(PLAN))),
        fit_metrics_aggregation_fn=lambda results: summed.append(len(results)) or {},
        evaluate_fn=evaluate,
    )
    workflow = DefaultWorkflow(fit, evaluate_workflow=lambda grid, context: None)
    workflow(grid, LegacyContext(context, ServerConfig(len(SHARES)), strategy))


if __name__ == "__main__":
    simulate(server_app, client_app, CLIENTS)
