"""Turns a run's events into metrics.csv, truth.json and summary.json."""

import math
import platform
from collections import Counter, defaultdict
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any, get_args

from fedwitness.chaincode.records import Record, TransferFault
from fedwitness.fl_nodes import events
from fedwitness.fl_nodes.events import Event
from fedwitness.fl_nodes.silo_scores import figure_name

from ..errors import DamagedLedger, InputError
from ..runs import events as run_events
from ..runs.folder import RunFolder, write_json
from ..runs.privacy_spent import RecordReader
from ..runs.repair import Repair
from ..runs.results import COSTS, first_few, read_metrics, read_truth
from ..runs.timeline import Timeline
from ..scenarios.schema import Scenario
from ..version import __version__
from .metrics_table import MetricsTable, Row
from .secure_tally import SecureTally
from .tallies import DetectionRates, privacy_spent
from .training import objective_of
from .truth import GroundTruth

FORMAT = 1

# Only the clients can measure these.
_CLIENTS_COSTS = ("bytes_download", "seconds_download", "seconds_training")
_LOST_TRANSFER_REASONS = ("absent", "dropped-out", *get_args(TransferFault))


class Recorder:
    """Keeps a run's results: it writes metrics.csv as events arrive, and the other two files on request.

    A deployed server sees only its own events. It passes `deployed`, which reads the records from the ledger.
    """

    def __init__(self, folder: RunFolder, scenario: Scenario, deployed: RecordReader | None = None) -> None:
        self._is_deployed = deployed is not None
        self._folder = folder
        self._scenario = scenario
        objective = objective_of(scenario)
        #: The name of the objective's own metric.
        self.metric: str = objective.metric
        self._higher_is_better = bool(objective.higher_is_better)
        self.completed = self.is_closed = False
        self.anchor: dict[str, Any] | None = None
        self.more_warnings: list[str] = []
        self._earlier_seconds = 0.0
        self._positive_class: str | None = None
        self._facts: dict[str, Any] = dict.fromkeys(["final_model", "stop_reason", "data_sha256", "ledger"])
        self._truth = GroundTruth(scenario)
        self._detection = DetectionRates(scenario, knows_attackers=not deployed)
        self._table = MetricsTable(folder.metrics, self.metric, self._detection.rates)
        self._rerouted: Counter[int] | None = Counter() if any(d.name == "reroute" for d in scenario.defenses) else None
        self._lost_transfers: set[tuple[int, str, str]] = set()
        self._skipped: dict[int, str] = {}
        self._is_scored_at_silos = False
        self._unscored: dict[int, str] = {}
        self._costs: dict[int, dict[str, float]] = defaultdict(lambda: dict.fromkeys(COSTS, 0))
        self._masked_uploads: dict[int, dict[str, events.CostMeasured]] = defaultdict(dict)
        self._costs_before_resume: dict[int, Counter[str]] = defaultdict(Counter)
        self._unknown_costs = dict.fromkeys(_CLIENTS_COSTS if deployed else ())
        self._privacy = privacy_spent(scenario, deployed or self._stored_records)
        self._privacy_at_close: dict[str, Any] | None = None
        self._secure = SecureTally(sees_clients=not deployed)

    @property
    def metrics(self) -> list[Row]:
        """The rows of metrics.csv. With `start_from` the first is round 0, so count rounds by `last_round`."""
        return self._table.rows

    @property
    def last_round(self) -> int:
        """The last round that has been scored, or 0."""
        return self._table.last_round

    def inherit(self, repair: Repair) -> None:
        """Start a repair's results with those of its parent, up to the round that is restarted."""
        restarted = repair.parent.round_id
        rows = read_metrics(repair.folder)
        self._table.inherit({number: row for number, row in rows.items() if number < restarted})
        # That round's models were trained and fetched once, by the parent.
        spent = {name: value for name, value in rows.get(restarted, {}).items() if value}
        self._costs[restarted].update({name: spent[name] for name in (spent.keys() & COSTS) - {"seconds_aggregation"}})
        if self._rerouted is not None:
            self._rerouted[restarted] = int(spent.get("rerouted", 0))
        self._facts["parent"] = repair.parent.model_dump() | {"barred": repair.barred}
        self._truth.inherit(read_truth(repair.folder), restarted)

    def catch_up(self, journal: Iterable[Event]) -> None:
        """Record the events from before a run was resumed."""
        inherited = self.last_round
        for event in journal:
            self.record(event)
        self._earlier_seconds = sum(row["seconds"] or 0 for row in self.metrics if row["round"] > inherited)

    def record(self, event: Event) -> None:
        """Take in one event."""
        match event:
            case events.ModelEvent() | events.PhasePublished():
                pass  # Most events are these, so they skip the other cases.
            case events.CostMeasured(masked_sha256=str(sha256)):
                self._masked_uploads[event.round_id][sha256] = event
            case events.CostMeasured():
                self._add_costs(event)
            case events.AttackActed():
                self._truth.add(event)
            case events.RoundScored() if event.round not in self._table:  # A resume in round 1 scores round 0 again.
                self._record_round(event)
            case events.RuleApplied():
                self._detection.add(event)
            case events.RoundSkipped():
                self._skipped[event.round_id] = event.why
            case events.FetchRerouted() if self._rerouted is not None:
                self._rerouted[event.round_id] += 1
            case events.ClientExcluded() | events.ClientDeclined() if event.reason in _LOST_TRANSFER_REASONS:
                self._lost_transfers.add((event.round_id, event.node_id, event.reason))
            case events.SumOpened() | events.UpdateClipped() | events.ClientDeclined() | events.RefusalNoticed():
                self._secure.add(event)
            case events.TaskCreated():
                self._record_task(event)
            case events.ScoreMissing():
                self._unscored[event.round_id] = event.why
            case events.DataRead():
                self._facts["data_notes"] = event.notes
            case events.Resumed():
                self._forget_from(event.round_id)
            case events.TaskFinished():
                self._facts["stop_reason"] = event.reason
                # A task that stops on its score does so after the next round has been made ready.
                self._truth.forget_from(self.last_round + 1)
            case run_events.RunStarted():
                self._facts.update(data_sha256=event.data_sha256 or None, ledger=event.ledger)
                self._positive_class = event.positive_class
                self._facts.setdefault("disk_estimate", event.disk_estimate)
                self._table.write()
            case run_events.WorkerReplaced():
                self.more_warnings.append(f"In round {self.last_round + 1}, {event.why}. It was replaced.")
            case run_events.PacketsCounted():
                self._record_packets(event)
            case run_events.TrainingCompleted():
                self.completed = True
            case run_events.RunAnchored():
                self.anchor = event.receipt
            case run_events.FolderClosed():
                self.is_closed = True
                self._privacy_at_close = self._privacy.summary()  # Before an attack rewrites the ledger.

    def write_truth(self) -> None:
        """Write truth.json."""
        write_json(self._folder.truth, {"format": FORMAT, "attacks": self._truth.as_json()})

    def write_summary(self, status: str, seconds: float, **more: Any) -> dict[str, Any]:
        """Write summary.json, and return what it holds. `seconds` is the time since the run started or resumed."""
        table, rows = self._table, self.metrics
        summary = {
            "format": FORMAT,
            "status": status,
            "rounds": self.last_round,
            "accuracy": table.last_row.get("accuracy"),
            "loss": _finite(table.last_row.get("loss")),
            "metric": self.metric,
            "score": _finite(table.last_score),
            "higher_is_better": self._higher_is_better,
            "scored_by": "silos" if self._is_scored_at_silos else "server",
            **{name: table.last_row.get(name) for name in ("scored_silos", "scored_rows") if self._is_scored_at_silos},
            "positive_class": self._positive_class,
            "metrics": {name: _finite(value) for name, value in table.last_measured.items()} | self._detection.rates(),
            "costs": {name: _total([row[name] for row in rows]) for name in COSTS} | self._unknown_costs,
            "privacy": self._privacy_at_close or self._privacy.summary(),
            "secure_aggregation": self._secure.summary(),
            **self._facts,
            "seconds": round(self._earlier_seconds + seconds, 3),
            **more,
            "warnings": self._warnings(),
            "versions": {"fedwitness": __version__, "python": platform.python_version()}
            | {name: version(name) for name in ("torch", "numpy", "safetensors")},
        }
        write_json(self._folder.summary, summary)
        return summary

    def _record_task(self, event: events.TaskCreated) -> None:
        if event.secure:
            self._secure.terms = dict(event.secure)
        if event.is_scored_at_silos and not self._is_scored_at_silos:
            self._is_scored_at_silos = True
            self.metric = self._table.metric = figure_name(self.metric)

    def _stored_records(self) -> list[Record] | None:
        try:
            timeline = Timeline.read(self._folder)
        except (DamagedLedger, InputError):
            return None
        if timeline.closed < self.last_round:  # It was cut, and would understate what was spent.
            return None
        return [entry.record for entry in timeline.entries]

    def _add_costs(self, event: events.CostMeasured) -> None:
        costs, spent = self._costs[event.round_id], vars(event)
        for name in spent.keys() & costs.keys():
            costs[name] += spent[name]

    def _forget_from(self, round_id: int) -> None:
        """Drop what is known of a round that runs again, since it emits its events again.

        A secure round goes on from its last step, so what became of its uploads is kept.
        """
        self._facts["resumed_in"] = [*self._facts.get("resumed_in", []), min(round_id, self._scenario.rounds)]
        if self._secure.terms:  # It may close before its clients have fetched and trained again.
            self._costs_before_resume[round_id] |= Counter(self._costs[round_id])
        else:
            self._truth.forget_from(round_id)
            self._lost_transfers = {lost for lost in self._lost_transfers if lost[0] < round_id}
        self._detection.forget_from(round_id)
        for by_round in self._costs, self._skipped, self._unscored, self._rerouted or {}:
            by_round.pop(round_id, None)

    def _record_round(self, event: events.RoundScored) -> None:
        for name, value in self._costs_before_resume.pop(event.round, Counter()).items():
            self._costs[event.round][name] = max(value, self._costs[event.round][name])
        for upload in self._masked_uploads.pop(event.round, {}).values():
            self._add_costs(upload)
        if self._secure.terms:  # After a resume, a transfer that had failed may have worked.
            self._lost_transfers -= {t for t in self._lost_transfers if t[0] == event.round and t[1] in event.included}
        if bounded := self._secure.max_norm_applied(event):
            self._detection.add(bounded)
        costs = self._costs.pop(event.round, None) or dict.fromkeys(COSTS, 0)
        costs["seconds_evaluation"] = event.seconds_evaluation
        row: Row = {
            "round": event.round,
            "accuracy": event.accuracy,
            "loss": event.loss,
            "reported_training_accuracy": event.reported_training_accuracy,
            "reported_test_accuracy": event.reported_test_accuracy,
            "included": len(event.included),
            "excluded": len(event.excluded),
            "seconds": event.seconds and round(event.seconds, 4),
        }
        if self._is_scored_at_silos:
            row |= {"scored_silos": event.silos, "scored_rows": event.rows}
        if self._rerouted is not None:
            row["rerouted"] = self._rerouted[event.round]
        row |= {name: round(value, 4) for name, value in costs.items()} | self._unknown_costs
        self._table.add(row, event.metrics, event.scores)
        if event.round == self.last_round:
            self._facts["final_model"] = event.sha256
        self._secure.close_round(event)
        if event.skipped and event.round not in self._secure.without_sum:
            self._skipped.setdefault(event.round, "too few usable models")

    def _record_packets(self, event: run_events.PacketsCounted) -> None:
        self._facts["packets_overflowed"] = self._facts.get("packets_overflowed", 0) + event.overflowed
        if event.overflowed:
            self.more_warnings.append(
                f"{event.overflowed} packets came faster than the interceptor took them, and were lost. "
                "No attack dropped them, and TCP sent them again."
            )
        if event.uncaptured:
            self.more_warnings.append(f"traffic.pcap lacks {event.uncaptured} packets that came too fast to save.")

    def _warnings(self) -> list[str]:
        warnings = [
            f"attacks.{n} ({self._scenario.attacks[n].name}) never acted: it changed nothing in this run."
            for n in self._truth.idle_attacks()
        ]
        blocked = self._truth.blocked_transfers()
        lost = [
            f"{node} in round {r} ({why})" for r, node, why in sorted(self._lost_transfers) if (r, node) not in blocked
        ]
        if lost:
            cause = "" if self._is_deployed else " that no attack caused"
            warnings.append(
                f"Timeouts or failed transfers{cause}: {first_few(lost)}. "
                "The same seed may give another model. Raise server.round_timeout or server.fetch_timeout."
            )
        if self._skipped:
            rounds = first_few([f"{number} ({why})" for number, why in self._skipped.items()])
            groups = " Under secure aggregation, a rule counts each group as one update." if self._secure.terms else ""
            warnings.append(f"Rounds that left the model unchanged: {rounds}.{groups}")
        if self._unscored:
            rounds = first_few([f"{number} ({why})" for number, why in self._unscored.items()], 3)
            warnings.append(f"Rounds whose model the silos did not score: {rounds}.")
        return warnings + self._secure.warnings() + self.more_warnings


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _total(values: list[float | None]) -> float | None:
    return None if None in values else round(sum(filter(None, values)), 4)
