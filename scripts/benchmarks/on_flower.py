"""The same work in Flower's simulation, set up for speed: on_flower.py WORKLOAD DATA FIRST_MODEL RESULT"""

import itertools
import json
import sys
import time
from pathlib import Path

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from workloads import PER_ROUND, WORKLOADS, count_right, first_weights, simulate_flower, train

NAME, DATA, FIRST_MODEL, RESULT = sys.argv[1:]
WORK = WORKLOADS[NAME]

client_app, server_app = ClientApp(), ServerApp()


@client_app.train()
def train_client(message: Message, context: Context) -> Message:
    weights, round_id = message.content["arrays"].to_numpy_ndarrays(), message.content["config"]["server-round"]
    trained = train(NAME, DATA, weights, int(context.node_config["partition-id"]), round_id)
    content = {"arrays": ArrayRecord(trained), "metrics": MetricRecord({"num-examples": WORK.samples})}
    return Message(RecordDict(content), reply_to=message)


@server_app.main()
def serve(grid: Grid, context: Context) -> None:
    import torch

    torch.set_num_threads(2)  # The clients are idle while it scores a model.
    grid.pull_interval = 0.01  # By default it looks for replies only every 0.1 s.
    ends, scores = [], []

    def evaluate(round_id: int, arrays: ArrayRecord) -> None:
        if round_id:
            scores.append(count_right(NAME, DATA, arrays.to_numpy_ndarrays()) / 10_000)
        ends.append(time.monotonic())

    strategy = FedAvg(1e-6, fraction_evaluate=0, min_train_nodes=PER_ROUND, min_available_nodes=WORK.clients)
    outcome = strategy.start(
        grid, ArrayRecord(first_weights(FIRST_MODEL)), WORK.rounds, 600, ConfigRecord(), evaluate_fn=evaluate
    )
    if len(outcome.train_metrics_clientapp) == WORK.rounds:
        seconds = [end - start for start, end in itertools.pairwise(ends)]
        Path(RESULT).write_text(json.dumps({"accuracy": scores[-1], "rounds": seconds}))


if __name__ == "__main__":
    simulate_flower(server_app, client_app, WORK.clients)
