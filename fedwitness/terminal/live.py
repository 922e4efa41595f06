"""Shows a run or a sweep as it goes on: a progress bar, or the demo's account of the protocol."""

from collections import Counter
from dataclasses import replace
from datetime import timedelta
from typing import Any

from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

from fedwitness.fl_nodes import events
from fedwitness.fl_nodes.algorithms.secure.steps import group_name
from fedwitness.fl_nodes.events import Event

from ..reporting.metric_names import CLASSIFIER_METRICS
from ..runs.events import FolderOpened, PrivacyAttackScored, RunStarted, WorkerReplaced
from ..runs.results import format_number
from ..runs.secure_rounds import describe_terms
from ..scenarios.schema import Scenario
from .output import counted, err, out, say, text

_NAMED = 3
_SETBACKS = (events.ClientExcluded, events.ClientDeclined, events.ClientWithdrew, events.UpdateClipped)
_PHASES = {
    "roster": "names the clients that mask their updates together",
    "masked": "publishes the digest of its masked update",
    "sum": "publishes the digest of the masked updates' sum",
    "confirm": "publishes a tag that checks the sum",
    "unmask": "asks for the seeds of the clients' own masks",
    "open": "publishes its seed",
    "recover": "asks for the shares of the missing seeds",
    "shares": "publishes its shares",
    "result": "ends the group's steps",
}


class RunDisplay:
    """Prints a line for each round, and on a terminal a bar with the time left. All goes to standard error."""

    def __init__(self) -> None:
        self._rounds = self._steps_in_round = 0
        self._metric = ""
        self._seconds, self._timed_rounds = 0.0, 0
        self.folder: str | None = None
        self._bar = _bar()
        self._task = self._bar.add_task("starting", total=None, start=False)
        self._downloads: dict[str, TaskID] = {}
        self._has_shown_data_notes = False
        # round -> client -> the reason that it gave. The server's is only `declined` or `withdrew`.
        self._own_reasons: dict[int, dict[str, str]] = {}

    def __enter__(self) -> "RunDisplay":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def __call__(self, event: Event) -> None:
        match event:
            case events.GlobalModelPublished():
                self._show_opening(event.round_id)
            case events.LocalModelPublished() | events.KeyPublished():
                self._bar.advance(self._task)
            case events.ModelEvent() | events.CostMeasured() | events.PhasePublished():
                pass  # Most events are these, so they skip the other cases.
            case events.RoundScored():
                self._show_result(event)
            case events.ClientDeclined():
                self._bar.advance(self._task)
                if event.reason in ("unavailable", "out-of-range"):
                    self._own_reasons.setdefault(event.round_id, {})[event.node_id] = event.reason
                elif event.reason == "record-refused":
                    say(f"round {event.round_id}: {event.node_id}: {event.detail}", console=err)
            case events.ClientWithdrew():
                self._own_reasons.setdefault(event.round_id, {})[event.node_id] = event.reason
            case events.GatewayLost():
                say(f"round {event.round_id}: {event.node_id}: {event.detail}", console=err)
            case events.Resumed():
                say(f"going on from round {min(event.round_id, self._rounds)}", console=err)
            case events.StateNotSaved():
                problem = f"what a plug-in of {event.node_id} remembers cannot be stored ({event.why})"
                say(f"round {event.round_id}: the run could not be resumed from here, as {problem}", console=err)
            case events.DownloadProgress():
                self._show_download(event)
            # The data is read again when a dead worker is replaced.
            case events.DataRead() if not self._has_shown_data_notes:
                self._has_shown_data_notes = True
                for note in event.notes:
                    say(f"data: {note}", console=err)
            case FolderOpened():
                self.folder, self._metric = event.path, event.metric
                self._rounds, self._steps_in_round = event.rounds, event.cohort_size + 1
            case RunStarted():
                if event.ledger != "embedded":
                    say(f"ledger: {event.ledger}", console=err)
                if event.positive_class is not None and self._metric in CLASSIFIER_METRICS:
                    say(f"positive class: {event.positive_class}", console=err)
            case PrivacyAttackScored():
                value, control = format_number(event.value), format_number(event.control)
                say(f"{event.name}, by {event.observer}: {value}  control {control}", console=err)
            case WorkerReplaced():
                say(f"{event.why}, and is replaced", console=err)

    def _show_result(self, event: events.RoundScored) -> None:
        if event.seconds is not None:
            self._seconds, self._timed_rounds = self._seconds + event.seconds, self._timed_rounds + 1
        left = timedelta(seconds=round(self._seconds / (self._timed_rounds or 1) * (self._rounds - event.round)))
        time_left = "" if err.is_terminal or event.round == 0 else f"  [{left} left]"
        own = self._own_reasons.pop(event.round, {})
        excluded = {n: own.get(n, why) if why in ("declined", "withdrew") else why for n, why in event.excluded.items()}
        say(_describe_round(replace(event, excluded=excluded), self._rounds, self._metric), time_left, console=err)

    def _show_opening(self, round_id: int) -> None:
        for download in self._downloads.values():
            self._bar.update(download, visible=False)
        self._bar.start_task(self._task)
        self._bar.update(
            self._task,
            description=f"round {round_id}/{self._rounds}" if round_id <= self._rounds else "finishing",
            total=self._rounds * self._steps_in_round,
            completed=(round_id - 1) * self._steps_in_round,
        )

    def _show_download(self, event: events.DownloadProgress) -> None:
        if event.file not in self._downloads:
            say(f"downloading {event.file}", console=err)
            self._downloads[event.file] = self._bar.add_task(event.file, total=event.total)
        self._bar.update(self._downloads[event.file], completed=event.done)


class SweepDisplay:
    """Prints a line for each run as it ends, and on a terminal a bar with the time left."""

    def __init__(self) -> None:
        self.bar = _bar()
        self._task = self.bar.add_task("runs", total=None)

    def __call__(self, done: int, total: int, row: dict[str, Any] | None) -> None:
        self.bar.update(self._task, completed=done, total=total, description=f"runs {done}/{total}")
        if row is None:
            say(
                f"{counted(total, 'run')}{f', of which {done} are complete already' if done else ''}",
                console=err,
            )
        else:
            outcome = (
                f"{row['metric']} {format_number(row['score'])}"
                if row["status"] == "completed"
                else f"{row['status']}: {row['error']}"
            )
            say(f"{done}/{total}  {row['run']}  {outcome}", console=err)


class Narrator:
    """Prints every step of the protocol as it happens."""

    def __init__(self, scenario: Scenario) -> None:
        self._rounds = scenario.rounds
        self._metric = ""
        self.folder: str | None = None
        # The server scores a model while the next round trains. That round's events wait here for the score's line.
        self._queued: list[Event] = []

    def __enter__(self) -> "Narrator":
        return self

    def __exit__(self, *_: object) -> None:
        self._print_queued()

    def __call__(self, event: Event) -> None:
        match event:
            case FolderOpened():
                self.folder, self._metric = event.path, event.metric
            case RunStarted():
                say(f"The ledger is {event.ledger}.")
            case events.RoundScored():
                say(text(_describe_round(event, self._rounds, self._metric), "bold green"))
                self._print_queued()
            case _ if self._queued or (isinstance(event, events.GlobalModelPublished) and event.round_id > 1):
                self._queued.append(event)
            case _:
                _print_step(event)

    def _print_queued(self) -> None:
        """Print the queued events, up to the opening of a later round."""
        queued, self._queued = self._queued, []
        for event in queued[:1]:
            _print_step(event)
        for event in queued[1:]:
            self(event)


def _print_step(event: Event) -> None:
    if step := _describe_step(event):
        if isinstance(event, events.GlobalModelPublished):
            out.print()
            say(text(f"Round {event.round_id}" if event.cohort else "The final model", "bold"))
        colour = "yellow" if isinstance(event, _SETBACKS) else "cyan"
        say(f"  {vars(event)['node_id']:<9} ", text(f"{event.kind:<16}", colour), step)


def _describe_step(event: Event) -> str | None:
    """Describe what a node did, if the event is a step of the protocol."""
    match event:
        case events.TaskCreated():
            secure = f", secure aggregation: {describe_terms(event.secure)}" if event.secure else ""
            return f"{counted(event.clients, 'client')}, {counted(event.rounds, 'round')}{secure}"
        case events.GlobalModelPublished() | events.LocalModelPublished():
            if event.training_accuracy is None:
                return _name_model(event)
            train, test = format_number(event.training_accuracy), format_number(event.test_accuracy)
            return f"{_name_model(event)}  train {train}  test {test}"
        case events.ModelFound():
            return f"finds {_name_model(event)} of {event.holder}"
        case events.FetchStarted():
            cached = " (address cached)" if event.is_cached else ""
            masked = ", masked," if event.role == "masked" else ""
            return f"fetches {event.size / 1000:.0f} kB{masked} from {event.holder}{cached}"
        case events.KeyPublished():
            return "has trained, and publishes its key for this round"
        case events.PhasePublished() if event.phase in _PHASES:
            return f"{group_name(event.group)} {event.phase}: {_PHASES[event.phase]}"
        case events.SumOpened():
            return f"{event.group}: unmasks the sum of {event.clients} updates"
        case events.UpdateClipped():
            return f"secure_aggregation.clip cuts {counted(event.values, 'value')} of its update"
        case events.ClientExcluded() | events.ClientDeclined() | events.ClientWithdrew():
            return f"{event.reason}: {event.detail}"
        case events.WitnessesCalled():
            return f"the server calls {', '.join(event.witnesses)} as witnesses for its file"
        case events.WitnessReported():
            return f"on the file of {event.holder}: {event.outcome}"
        case events.TaskFinished():
            return f"stopped on {event.reason}"
    return None


def _name_model(event: events.ModelEvent) -> str:
    return f"{event.role} model {str(event.sha256)[:8]}"


def _describe_round(event: events.RoundScored, rounds: int, metric: str) -> str:
    """Return a round's line, which leads with the objective's own metric."""
    parts = [f"round {event.round}/{rounds}"]
    if event.loss is not None:  # Else the round was not evaluated.
        if metric != "loss":
            parts.append(f"{metric} {format_number(event.score(metric))}")
        parts.append(f"loss {event.loss:.4g}")
    if event.round:
        parts.append(f"included {len(event.included)}")
    for name, value in list(event.metrics.items())[:_NAMED]:
        parts.append(f"{'own_' if name == metric else ''}{name} {format_number(value)}")
    if len(event.excluded) > _NAMED:
        counts = Counter(event.excluded.values())
        parts.append("excluded " + ", ".join(f"{count} {reason}" for reason, count in counts.items()))
    elif event.excluded:
        parts.append("excluded " + ", ".join(f"{node} ({reason})" for node, reason in event.excluded.items()))
    if event.skipped:
        parts.append("model unchanged")
    return "  ".join(parts)


def _bar() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=err,
        transient=True,
        disable=not err.is_terminal,
        redirect_stdout=False,
        speed_estimate_period=3600,
    )
