"""What is shown while a run goes on: a progress bar, or the demo's account of the protocol."""

from collections import Counter
from datetime import timedelta
from typing import Any

from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

from ..runs.journal import Event
from ..scenarios.schema import Scenario
from .output import counted, err, figure, out, say, text

_NAMED = 3


class RunDisplay:
    """A line for each round, and on a terminal a bar with the time left. All on standard error."""

    def __init__(self) -> None:
        self._rounds = self._steps_in_round = 0
        self._seconds, self._timed = 0.0, 0
        self.folder: str | None = None
        self._bar = _bar()
        self._task = self._bar.add_task("starting", total=None, start=False)
        self._downloads: dict[str, TaskID] = {}
        self._has_told_of_data = False

    def __enter__(self) -> "RunDisplay":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def __call__(self, event: Event) -> None:
        match event["kind"]:
            case "folder":
                self.folder, self._rounds, self._steps_in_round = (
                    event["path"],
                    event["rounds"],
                    event["cohort_size"] + 1,
                )
            case "started" if event["ledger"] != "embedded":
                say(f"ledger: {event['ledger']}", console=err)
            # The data is read again when a dead worker is replaced.
            case "data" if not self._has_told_of_data:
                self._has_told_of_data = True
                for note in event["notes"]:
                    say(f"data: {note}", console=err)
            case "download":
                self._show_download(event)
            case "metadataPublish" if "cohort" in event:
                self._show_opening(event["round_id"])
            case "metadataPublish":
                self._bar.advance(self._task)
            case "roundDecline":
                self._bar.advance(self._task)
                if event["reason"] == "record-refused":
                    say(f"round {event['round_id']}: {event['node_id']}: {event['detail']}", console=err)
            case "cut-off":
                say(f"round {event['round_id']}: {event['node_id']}: {event['detail']}", console=err)
            case "resumed":
                say(f"going on from round {min(event['round_id'], self._rounds)}", console=err)
            case "forgotten":
                problem = f"what a plug-in of {event['node_id']} remembers cannot be stored ({event['why']})"
                say(f"round {event['round_id']}: the run could not be resumed from here, as {problem}", console=err)
            case "replaced":
                say(f"{event['why']}, and is replaced", console=err)
            case "round":
                if event["seconds"] is not None:
                    self._seconds, self._timed = self._seconds + event["seconds"], self._timed + 1
                left = timedelta(seconds=round(self._seconds / (self._timed or 1) * (self._rounds - event["round"])))
                say(_result(event, self._rounds), "" if err.is_terminal else f"  [{left} left]", console=err)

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

    def _show_download(self, event: Event) -> None:
        if event["file"] not in self._downloads:
            say(f"downloading {event['file']}", console=err)
            self._downloads[event["file"]] = self._bar.add_task(event["file"], total=event["total"])
        self._bar.update(self._downloads[event["file"]], completed=event["done"])


class SweepDisplay:
    """A line for each run as it ends, and on a terminal a bar with the time left."""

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
                f"accuracy {figure(row['accuracy'])}"
                if row["status"] == "completed"
                else f"{row['status']}: {row['error']}"
            )
            say(f"{done}/{total}  {row['run']}  {outcome}", console=err)


class Narrator:
    """Every step of the protocol, as it happens."""

    def __init__(self, scenario: Scenario) -> None:
        self._rounds = scenario.rounds
        self.folder: str | None = None
        self._held: list[Event] = []
        self._awaits_result = False

    def __enter__(self) -> "Narrator":
        return self

    def __exit__(self, *_: object) -> None:
        self._release()

    def __call__(self, event: Event) -> None:
        # The server scores a model while the next round trains. Its line still belongs before that round's.
        if event["kind"] == "folder":
            self.folder = event["path"]
        elif event["kind"] == "started":
            say(f"The ledger is {event['ledger']}.")
        elif event["kind"] == "round":
            say(text(_result(event, self._rounds), "bold green"))
            self._release()
        elif self._awaits_result or ("cohort" in event and event["round_id"] > 1):
            self._awaits_result = True
            self._held.append(event)
        else:
            self._tell(event)

    def _release(self) -> None:
        held, self._held, self._awaits_result = self._held, [], False
        for event in held[:1]:
            self._tell(event)
        for event in held[1:]:
            self(event)

    def _tell(self, event: Event) -> None:
        if step := _step(event):
            if "cohort" in event:
                out.print()
                say(text(f"Round {event['round_id']}" if event["cohort"] else "The final model", "bold"))
            colour = "yellow" if event["kind"] in ("excluded", "roundDecline") else "cyan"
            say(f"  {event['node_id']:<9} ", text(f"{event['kind']:<16}", colour), step)


def _step(event: Event) -> str | None:
    model = f"{event.get('role')} model {str(event.get('sha256'))[:8]}"
    match event["kind"]:
        case "taskCreate":
            return f"{counted(event['clients'], 'client')}, {counted(event['rounds'], 'round')}"
        case "metadataPublish" if event["training_accuracy"] is not None:
            return f"{model}  train {figure(event['training_accuracy'])}  test {figure(event['test_accuracy'])}"
        case "metadataPublish":
            return model
        case "metadataGet":
            return f"finds {model} of {event['holder']}"
        case "dataGet":
            cached = " (address cached)" if event["is_cached"] else ""
            return f"fetches {event['size'] / 1000:.0f} kB from {event['holder']}{cached}"
        case "excluded" | "roundDecline":
            return f"{event['reason']}: {event['detail']}"
        case "taskFinish":
            return f"stopped on {event['reason']}"
    return None


def _result(event: Event, rounds: int) -> str:
    excluded = event["excluded"]
    score = "" if event["loss"] is None else f"accuracy {figure(event['accuracy'])}  loss {event['loss']:.4g}  "
    line = f"round {event['round']}/{rounds}  {score}included {len(event['included'])}"
    line += "".join(f"  {name} {figure(value)}" for name, value in list(event["metrics"].items())[:_NAMED])
    if len(excluded) > _NAMED:
        line += "  excluded " + ", ".join(f"{n} {reason}" for reason, n in Counter(excluded.values()).items())
    elif excluded:
        line += "  excluded " + ", ".join(f"{node} ({reason})" for node, reason in excluded.items())
    return line + ("  model unchanged" if event["skipped"] else "")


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
