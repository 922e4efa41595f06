"""Turns a run's events into metrics.csv, truth.json and summary.json."""

import math
import platform
from collections import Counter, defaultdict
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any, get_args

from fedwitness.attacks.base import IDLE_ACTIONS
from fedwitness.chaincode.records import ModelRecord, TransferFault

from ..errors import DamagedLedger, InputError
from ..runs.folder import RunFolder, write_json
from ..runs.journal import Event
from ..runs.repair import Repair
from ..runs.results import COSTS, METRICS, read_metrics, read_truth
from ..runs.spreadsheets import append_csv, write_csv
from ..runs.timeline import Timeline
from ..scenarios.schema import Scenario
from ..version import __version__
from .tallies import Detection, ModelReader, PrivacySpent

FORMAT = 1

# Acts after which a client's model may well be missing.
_BLOCKING_ACTIONS = ("drop", "reset", "delay", "modify", "serve-local", "serve-global", "showing")
# Only the clients can measure these.
_CLIENTS_COSTS = ("bytes_download", "seconds_download", "seconds_training")
_SHOWN = 5

# round, node, action, and a detail or ""
_Act = tuple[int, str, str, str]


class Recorder:
    """With `deployed`, it sees the server's events alone, and reads the ledger's model records through that."""

    def __init__(self, folder: RunFolder, scenario: Scenario, deployed: ModelReader | None = None) -> None:
        self._is_deployed = deployed is not None
        self._folder = folder
        self._scenario = scenario
        self.metrics: list[dict[str, Any]] = []
        self.completed = self.is_closed = False
        self.earlier_seconds = 0.0
        self.anchor: dict[str, Any] | None = None
        self.more_warnings: list[str] = []
        self._facts: dict[str, Any] = dict.fromkeys(["final_model", "stop_reason", "data_sha256", "ledger"])
        self._acts: list[set[_Act]] = [set() for _ in scenario.attacks]
        self._rerouted: Counter[int] | None = Counter() if any(d.name == "reroute" for d in scenario.defenses) else None
        self._losses: list[tuple[int, str, str]] = []
        self._skipped: dict[int, str] = {}
        self._columns = [*METRICS, *COSTS]
        self._measured: dict[str, float | None] = {}
        self._costs: dict[int, dict[str, float]] = defaultdict(lambda: dict.fromkeys(COSTS, 0))
        self._unknown = dict.fromkeys(_CLIENTS_COSTS if deployed else ())
        self._detection = Detection(scenario, knows_attackers=not deployed)
        self._privacy = PrivacySpent(scenario, deployed or self._stored_models)
        self._privacy_at_close: dict[str, Any] | None = None

    def inherit(self, repair: Repair) -> None:
        """The figures and the truth of a repair are those of its whole line of rounds."""
        again = repair.parent.round_id
        rows = read_metrics(repair.folder)
        self.metrics += [row for number, row in rows.items() if number < again]
        # That round's models were trained and fetched once, by the parent.
        spent = {name: value for name, value in rows.get(again, {}).items() if value}
        self._costs[again].update({name: spent[name] for name in (spent.keys() & COSTS) - {"seconds_aggregation"}})
        if self._rerouted is not None:
            self._rerouted[again] = int(spent.get("rerouted", 0))
        self._columns = list(self.metrics[0]) if self.metrics else self._columns
        self._facts["parent"] = repair.parent.model_dump() | {"barred": repair.barred}
        for acts, attack in zip(self._acts, read_truth(repair.folder), strict=False):
            acts.update((a.round_id, a.node_id, a.action, a.detail) for a in attack.acts if a.round_id <= again)

    def catch_up(self, events: Iterable[Event]) -> None:
        """With the journal of a run that goes on."""
        inherited = len(self.metrics)
        for event in events:
            self.record(event)
        self.earlier_seconds = sum(row["seconds"] or 0 for row in self.metrics[inherited:])

    def record(self, event: Event) -> None:
        match event["kind"]:
            case "started":
                self._facts.update(data_sha256=event["data_sha256"], ledger=event["ledger"])
                self._facts.setdefault("disk_estimate", event.get("disk_estimate"))
                write_csv(self._folder.metrics, self._columns, self.metrics)
            case "data":
                self._facts["data_notes"] = event["notes"]
            case "resumed":
                self._forget_from(event["round_id"])
            case "replaced":
                self.more_warnings.append(f"In round {len(self.metrics) + 1}, {event['why']}. It was replaced.")
            case "round":
                self._record_round(event)
            case "rule":
                self._detection.see(event)
            case "skip":
                self._skipped[event["round_id"]] = event["why"]
            case "phase":
                for name in event.keys() & COSTS:
                    self._costs[event["round_id"]][name] += event[name]
            case "act":
                act = event["round_id"], event["node_id"], event["action"], event.get("detail") or ""
                self._acts[event["attack"]].add(act)
            case "rerouted" if self._rerouted is not None:
                self._rerouted[event["round_id"]] += 1
            case "packets":
                self._record_packets(event)
            case "excluded" | "roundDecline":
                if event["reason"] in ("absent", *get_args(TransferFault)):
                    self._losses.append((event["round_id"], event["node_id"], event["reason"]))
            case "taskFinish":
                self._facts["stop_reason"] = event["reason"]
                # On accuracy, it stops after the next round has been made ready.
                self._acts = [{act for act in acts if act[0] <= len(self.metrics)} for acts in self._acts]
            case "completed":
                self.completed = True
            case "anchored":
                self.anchor = event["receipt"]
            case "closed":
                self.is_closed = True
                self._privacy_at_close = self._privacy.summary()  # Before an attack rewrites the ledger.

    def write_truth(self) -> None:
        attacks = [
            entry.model_dump(include={"name", "from_round", "to_round"})
            | {
                "clients": self._scenario.named_clients(entry.clients),
                "acted": _has_acted(acts),
                "acts": [
                    {"round_id": round_id, "node_id": node_id, "action": action}
                    | ({"detail": detail} if detail else {})
                    for round_id, node_id, action, detail in sorted(acts)
                ],
            }
            for entry, acts in zip(self._scenario.attacks, self._acts, strict=True)
        ]
        write_json(self._folder.path / "truth.json", {"format": FORMAT, "attacks": attacks})

    def write_summary(self, status: str, seconds: float, **more: Any) -> dict[str, Any]:
        last = self.metrics[-1] if self.metrics else {}
        summary = {
            "format": FORMAT,
            "status": status,
            "rounds": last.get("round", 0),
            "accuracy": last.get("accuracy"),
            "loss": _finite(last.get("loss")),
            "metrics": {name: _finite(value) for name, value in self._measured.items()} | self._detection.rates(),
            "costs": {name: _total([row[name] for row in self.metrics]) for name in COSTS} | self._unknown,
            "privacy": self._privacy_at_close or self._privacy.summary(),
            **self._facts,
            "seconds": round(self.earlier_seconds + seconds, 3),
            **more,
            "warnings": self._warnings(),
            "versions": {"fedwitness": __version__, "python": platform.python_version()}
            | {name: version(name) for name in ("torch", "numpy", "safetensors")},
        }
        write_json(self._folder.summary, summary)
        return summary

    def _stored_models(self) -> list[ModelRecord] | None:
        try:
            timeline = Timeline.read(self._folder)
        except (DamagedLedger, InputError):
            return None
        if timeline.closed < len(self.metrics):  # It was cut, and would understate what was spent.
            return None
        return [entry.record for entry in timeline.entries if isinstance(entry.record, ModelRecord)]

    def _forget_from(self, round_id: int) -> None:
        """That round is played again, and tells all of this anew."""
        self._facts["resumed_in"] = [*self._facts.get("resumed_in", []), min(round_id, self._scenario.rounds)]
        self._acts = [{act for act in acts if act[0] < round_id} for acts in self._acts]
        self._losses = [loss for loss in self._losses if loss[0] < round_id]
        self._detection.forget_from(round_id)
        for by_round in self._costs, self._skipped, self._rerouted or {}:
            by_round.pop(round_id, None)

    def _record_round(self, event: Event) -> None:
        costs = (self._costs.pop(event["round"], None) or dict.fromkeys(COSTS, 0)) | {
            "seconds_evaluation": event["seconds_evaluation"]
        }
        # A user's column must not take the place of one of ours.
        taken = (*METRICS, *COSTS, *(() if self._rerouted is None else ["rerouted"]))
        self._measured = {f"own_{n}" if n in taken else n: value for n, value in event["metrics"].items()}
        row = {name: event[name] for name in METRICS} | self._measured | self._detection.rates(event["round"])
        if self._rerouted is not None:
            row["rerouted"] = self._rerouted[event["round"]]
        row.update(
            included=len(event["included"]),
            excluded=len(event["excluded"]),
            seconds=event["seconds"] and round(event["seconds"], 4),
        )
        self.metrics.append(row := row | {name: round(value, 4) for name, value in costs.items()} | self._unknown)
        if new := [name for name in row if name not in self._columns]:
            self._columns[-len(COSTS) : -len(COSTS)] = new
            self.metrics[:] = [
                dict.fromkeys(self._columns) | self._detection.rates(old["round"]) | old for old in self.metrics
            ]
            write_csv(self._folder.metrics, self._columns, self.metrics)
        else:
            append_csv(self._folder.metrics, self._columns, row)
        self._facts["final_model"] = event["sha256"]
        if event["skipped"]:
            self._skipped.setdefault(event["round"], "too few usable models")

    def _record_packets(self, event: Event) -> None:
        self._facts["packets_overflowed"] = self._facts.get("packets_overflowed", 0) + event["overflowed"]
        if event["overflowed"]:
            self.more_warnings.append(
                f"{event['overflowed']} packets came faster than the interceptor took them, and were lost. "
                "No attack dropped them, and TCP sent them again."
            )
        if event["uncaptured"]:
            self.more_warnings.append(f"traffic.pcap lacks {event['uncaptured']} packets that came too fast to save.")

    def _warnings(self) -> list[str]:
        warnings = [
            f"attacks.{n} ({entry.name}) never acted: it changed nothing in this run."
            for n, (entry, acts) in enumerate(zip(self._scenario.attacks, self._acts, strict=True))
            if not _has_acted(acts)
        ]
        attacked = {(r, node) for acts in self._acts for r, node, action, _ in acts if action in _BLOCKING_ACTIONS}
        lost = [f"{node} in round {r} ({why})" for r, node, why in sorted(self._losses) if (r, node) not in attacked]
        if lost:
            cause = "" if self._is_deployed else " that no attack caused"
            warnings.append(
                f"Timeouts or failed transfers{cause}: {_some(lost)}. "
                "The same seed may give another model. Raise server.round_timeout or server.fetch_timeout."
            )
        if self._skipped:
            rounds = _some([f"{number} ({why})" for number, why in self._skipped.items()])
            warnings.append(f"Rounds that left the model unchanged: {rounds}.")
        return warnings + self.more_warnings


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _total(values: list[float | None]) -> float | None:
    return None if None in values else round(sum(filter(None, values)), 4)


def _has_acted(acts: Iterable[_Act]) -> bool:
    return any(action not in IDLE_ACTIONS for _, _, action, _ in acts)


def _some(items: list[str]) -> str:
    more = f" and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return ", ".join(items[:_SHOWN]) + more
