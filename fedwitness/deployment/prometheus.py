"""A role's metrics for Prometheus. None holds a single client's figures, which secure aggregation hides."""

from collections.abc import Callable, Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily, InfoMetricFamily, Metric

from fedwitness.fl_nodes import events

from ..version import __version__
from .health import MOST_NAMED, Health

#: The version of the text format that every Prometheus reads.
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_ROUND_SECONDS = (0.25, 1, 2.5, 5, 15, 30, 60, 150, 300, 600, 1800, 3600)


class RoleMetrics:
    """Counts what a role does, from the start of its process. `health` gives the present state."""

    def __init__(self, role: str, health: Callable[[], Health]) -> None:
        # The `_created` series would only repeat when the process started.
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._health = health
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

        def on(*roles: str) -> CollectorRegistry | None:
            return self._registry if role in roles else None

        def counter(name: str, meaning: str, roles: tuple[str, ...], *labels: str) -> Counter:
            return Counter(f"fedwitness_{name}", meaning, labels, registry=on(*roles))

        server, nodes = ("server",), ("server", "client")
        self._rounds = counter("rounds_closed", "Rounds that the server has closed.", server)
        self._skipped = counter("rounds_skipped", "Closed rounds that left the model unchanged.", server)
        self._included = counter("updates_included", "Updates that went into a global model.", server)
        self._excluded = counter("updates_excluded", "Sampled clients that were left out.", server, "reason")
        self._fetched = counter("fetched_bytes", "Bytes of the rounds' files that were fetched.", nodes)
        self._failed = counter("fetches_retried", "Fetches whose first try failed.", nodes)
        self._training = counter("training_seconds", "Time spent on local training.", ("client",))
        self._submitted = counter("transactions", "Submissions to the ledger.", ("gateway",), "method", "outcome")
        self._block = Gauge("fedwitness_last_block", "The block of the last submission.", registry=on("gateway"))
        self._score = Gauge("fedwitness_model_score", "The global model's score.", ["metric"], registry=on("server"))
        self._duration = Histogram(
            "fedwitness_round_duration_seconds", "How long rounds took.", buckets=_ROUND_SECONDS, registry=on("server")
        )

    def as_text(self) -> bytes:
        return generate_latest(self._registry)

    def observe(self, event: events.Event) -> None:
        """Count a node's event."""
        match event:
            case events.RoundScored():
                self._observe_round(event)
            case events.CostMeasured():
                self._fetched.inc(event.bytes_download + event.bytes_upload)
                self._training.inc(event.seconds_training)
            case events.FetchRetrying():
                self._failed.inc()

    def count_transaction(self, method: str, block: int | None) -> None:
        """Count a submission with one of the contract's methods. One that was refused has no block."""
        self._submitted.labels(method, "refused" if block is None else "committed").inc()
        if block is not None:
            self._block.set(block)

    def forget_scores(self) -> None:
        self._score.clear()

    def _observe_round(self, event: events.RoundScored) -> None:
        for name in "accuracy", "loss", *event.scores:
            if (score := event.score(name)) is not None:
                self._score.labels(name).set(score)
        if not event.round:
            return
        self._rounds.inc()
        self._skipped.inc(bool(event.skipped))
        self._included.inc(len(event.included))
        for reason in event.excluded.values():
            self._excluded.labels(reason.partition(":")[0]).inc()  # Without the name of the filter.
        if event.seconds is not None:
            self._duration.observe(event.seconds)

    def collect(self) -> Iterator[Metric]:
        """Yield the role's health as gauges. The registry calls it for each scrape."""
        now = self._health()
        about = {"role": now.role, "name": now.name, "version": __version__}
        yield InfoMetricFamily("fedwitness_role", "The role that this process runs.", about)
        if now.task:
            yield InfoMetricFamily("fedwitness_task", "The task that it works on.", {"task": now.task})
        yield _gauge("state", "1 for the state that it is in.", ["state"], {(now.state,): 1})
        yield _gauge("round", "The latest round that it has seen.", [], {(): now.round})
        yield _gauge("healthy", "0 while the health check reports trouble.", [], {(): not now.trouble})
        if now.role in ("server", "client"):
            yield _gauge("gateway_lost", "1 while it cannot use its gateway.", [], {(): now.is_cut_off})
        if now.role == "server":
            yield from _waits(now)
        if now.audit:
            yield _gauge("audited_round", "The last round that its own audit has checked.", [], {(): now.audit[0]})
            findings: dict[tuple[str, ...], float] = {(kind,): n for kind, n in now.audit[1].items()}
            yield _gauge("audit_findings", "What its own audit has found.", ["kind"], findings)


def _waits(now: Health) -> Iterator[Metric]:
    yield _gauge("awaited_clients", "Clients that it waits for.", [], {(): len({one.name for one in now.awaited})})
    yield _gauge("stalling_clients", "Clients that stall the rounds.", [], {(): len(now.stalls)})
    yield _gauge(
        "client_wait_seconds",
        "How long it has been waiting for a client.",
        ["client", "step"],
        {(one.name, one.step): one.seconds for one in now.awaited[:MOST_NAMED]},
    )
    yield _gauge(
        "client_stalled_rounds",
        "Rounds that a client has let time out since it last got through.",
        ["client"],
        {(one.name,): one.rounds for one in now.stalls[:MOST_NAMED]},
    )


def _gauge(name: str, meaning: str, labels: list[str], values: dict[tuple[str, ...], float]) -> Metric:
    family = GaugeMetricFamily(f"fedwitness_{name}", meaning, labels=labels)
    for label_values, value in values.items():
        family.add_metric(label_values, value)
    return family
