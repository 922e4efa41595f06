"""A ServerApp and a ClientApp that follow a plan, for Flower's simulation and for its deployment runtime.

`BENCHMARK_PLAN` and `BENCHMARK_RESULTS` name the two folders. `BENCHMARK_POLL_SECONDS` is the pause between looks for
replies, and `BENCHMARK_IN_FLIGHT` may limit the messages that await one.
"""

import itertools
import os
import sys
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg, FedMedian
from peer_training import Learner, learner_of
from plan import ClientScores, Plan, Results

# On lines of their own, where `flwr run` looks for them.
client_app = ClientApp()
server_app = ServerApp()


@client_app.train()
def train(message: Message, context: Context) -> Message:
    learner, config = learner_of(os.environ["BENCHMARK_PLAN"]), message.content["config"]
    turn = learner.plan.rounds[config["round"] - 1][config["place"]]
    learner.load(map(torch.from_numpy, message.content["arrays"].to_numpy_ndarrays()))
    scores = learner.take_turn(config["round"], turn)._asdict() | {"num-examples": turn.samples}
    return Message(RecordDict({"arrays": _arrays(learner), "metrics": MetricRecord(scores)}), reply_to=message)


class PlannedCohorts:
    """Makes one of Flower's strategies sample the plan's cohorts."""

    def __init__(self, plan: Plan, results: Results, nodes: list[int]) -> None:
        super().__init__(fraction_evaluate=0, train_metrics_aggr_fn=self._keep_scores)
        self._plan, self._results, self._nodes = plan, results, nodes

    def configure_train(self, server_round: int, arrays: ArrayRecord, *_: Any) -> Iterable[Message]:
        for place, turn in enumerate(self._plan.rounds[server_round - 1]):
            content = RecordDict({"arrays": arrays, "config": ConfigRecord({"round": server_round, "place": place})})
            yield Message(content, dst_node_id=self._nodes[turn.client], message_type=MessageType.TRAIN)

    def _keep_scores(self, replies: list[RecordDict], weighted_by: str) -> MetricRecord:
        fields = ClientScores._fields
        self._results.add_clients(ClientScores(*(reply["metrics"][name] for name in fields)) for reply in replies)
        return MetricRecord()


class PlannedAverage(PlannedCohorts, FedAvg):
    pass


class PlannedMedian(PlannedCohorts, FedMedian):
    pass


@server_app.main()
def serve(grid: Grid, context: Context) -> None:
    learner = Learner(plan := Plan.read(os.environ["BENCHMARK_PLAN"]))
    results = Results(Path(os.environ["BENCHMARK_RESULTS"]), len(plan.rounds))
    grid.send_and_receive = partial(_send_and_receive, grid)
    while len(nodes := sorted(grid.get_node_ids())) < plan.clients:
        time.sleep(0.05)
    scoring: list[Future[None]] = []

    def score(weights: list[Any]) -> None:
        learner.load(map(torch.from_numpy, weights))
        results.add_score(*learner.score().tolist())

    def score_beside_next_round(round_id: int, arrays: ArrayRecord) -> None:
        if scoring:
            scoring.pop().result()
        if round_id:
            results.end_round(round_id, weights := arrays.to_numpy_ndarrays())
            scoring.append(background.submit(score, weights))

    strategy = {"fedavg": PlannedAverage, "median": PlannedMedian}[plan.aggregator](plan, results, nodes)
    with ThreadPoolExecutor(1) as background:
        strategy.start(grid, _arrays(learner), len(plan.rounds), evaluate_fn=score_beside_next_round)
        scoring.pop().result()


def _send_and_receive(grid: Grid, messages: Iterable[Message], timeout: float) -> list[Message]:
    """Stand in for the grid's own method, which looks for replies only every 0.1 s, or every 3 s when deployed."""
    unsent, awaited, replies = iter(messages), set(), []
    most = int(os.environ.get("BENCHMARK_IN_FLIGHT", sys.maxsize))
    while True:
        if batch := list(itertools.islice(unsent, most - len(awaited))):
            awaited.update(grid.push_messages(batch))
        if not awaited:
            break
        time.sleep(float(os.environ["BENCHMARK_POLL_SECONDS"]))
        replies += grid.pull_messages(awaited)
        awaited -= {reply.metadata.reply_to_message_id for reply in replies}
    if failed := next((reply for reply in replies if reply.has_error()), None):
        raise RuntimeError(f"a client failed: {failed.error.reason}")
    return replies


def _arrays(learner: Learner) -> ArrayRecord:
    return ArrayRecord([values.numpy() for values in learner.weights])
