"""`fedwitness.debug`: steps through a run's rounds and clients, with breakpoints."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from fedwitness.chaincode.records import in_node_order
from fedwitness.fl_nodes.events import Emit, ignore
from fedwitness.fl_nodes.history import Signed

from ..auditing.audit import audit
from ..auditing.findings import Finding
from ..errors import InputError, suggestion
from ..forensics.localize import JudgedHistory, Localisation, localize_round, require_single_updates
from ..runs import locks as steering
from ..runs.folder import PathLike
from ..runs.results import COSTS, Metrics, read_metrics
from ..runs.secure_rounds import exclusion_reasons, group_members, group_rounds
from ..runs.timeline import Reader, Timeline
from .secure_groups import NO_RESTART, open_groups, require_whole
from .stops import Breakpoint, Condition, Stop

if TYPE_CHECKING:  # They are slow to import, and stepping through a run needs none of them.
    from ..inference.inputs.reading import Inputs
    from ..runs.trace_report import TraceReport
    from ..scenarios.loading import Source
    from ..scenarios.schema import Scenario
    from ..simulation.run_result import RunResult
    from .reaggregation import Reaggregator

POLL_SECONDS = 0.25


class Debugger:
    """Steps through a run, finished or live. It starts before the first round.

    Only `pause` and `restart` affect the run. A scenario with plug-ins or anchors is used only if it is given as
    `scenario`.
    """

    def __init__(self, run: PathLike, scenario: "Source | None" = None) -> None:
        self.folder = steering.await_started(run)
        self.stop: Stop | None = None
        self.breakpoints: list[Breakpoint] = []
        self.removed: list[str] = []
        self._given_scenario = scenario
        self._reader, self._pause = Reader(self.folder, keeps_blocks=True), ExitStack()
        self._metrics: Metrics = {}
        self._findings: tuple[int, list[Finding]] = 0, []
        self._judged, self._numbers = JudgedHistory(), 0
        #: Whom the last trace accused, unless localisation has been asked since, and whom any trace accused.
        self._last_traced: list[str] | None = None
        self._ever_traced: set[str] = set()
        self.is_paused = False
        self.refresh()
        if scenario:
            self._scenario  # noqa: B018  # A wrong name is refused now, not at the first use.

    def __enter__(self) -> "Debugger":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._pause.close()
        self._reader.close()

    @property
    def timeline(self) -> Timeline:
        return self._reader.timeline

    def refresh(self) -> int:
        """Read what a live run has added. Returns the number of rounds that can be visited."""
        self.is_live = steering.is_live(self.folder)  # First, so that the last reading misses nothing.
        closed = self._reader.read_on().closed
        if closed > max(self._metrics, default=0):
            self._metrics = read_metrics(self.folder)
        # The server scores a model just after it closes the round.
        self.rounds = min(closed, max(self._metrics, default=0)) if self.is_live else closed
        return self.rounds

    def break_at(
        self, round: int | None = None, client: str | None = None, condition: str | Callable[[Stop], bool] | None = None
    ) -> Breakpoint:
        """Set a breakpoint. A `condition` is a text such as `accuracy falls 0.02`, or a function of the `Stop`."""
        if round is None and client is None and condition is None:
            raise InputError("a breakpoint needs a round, a client or a condition")
        if round is not None and not 1 <= round <= self._await_task().task.rounds:
            raise InputError(f"there is no round {round}. The task has rounds 1 to {self.timeline.task.rounds}.")
        if client is not None:
            self._known([client])
        if isinstance(condition, str):
            condition = Condition.parse(condition)
            if condition.name == "accuracy" and (task := self._await_task().task).targets == "numbers":
                raise InputError(f"this task predicts numbers, and so has no accuracy. Its metric is {task.metric}.")
            if condition.name == "accused":
                require_single_updates(self._await_task())
            if self.rounds:
                condition.require_known(self._at(self.rounds).metrics)
        self._numbers += 1
        self.breakpoints.append(Breakpoint(self._numbers, round, client, condition))
        return self.breakpoints[-1]

    def clear(self, number: int | None = None) -> None:
        if number is not None and number not in [point.number for point in self.breakpoints]:
            raise InputError(f"there is no breakpoint {number}")
        self.breakpoints = [point for point in self.breakpoints if number not in (None, point.number)]

    def cont(self) -> Stop | None:
        """Go to the next round where a breakpoint fires, waiting for a live run. Returns None if the run ends first."""
        while self._await_round(number := (self.stop.round_id if self.stop else 0) + 1):
            stop = self.stop = self._at(number)
            if point := next((point for point in self.breakpoints if point.fires_at(stop)), None):
                self.stop = replace(stop, client=point.client, breakpoint=point)
                if isinstance(point.condition, Condition) and point.condition.name == "accused":
                    self._last_traced = None
                return self.stop
        return None

    def goto(self, round: int) -> Stop:
        if self.refresh() < round <= self.timeline.closed:
            self._await_round(round)
        self.stop = self._at(round)
        return self.stop

    def next(self) -> Stop:
        """Go to the next round, waiting for a live run. Inside a round, go to its next client."""
        if self.stop and self.stop.client:
            return self._beside(self.stop, 1)
        if not self._await_round(number := (self.stop.round_id if self.stop else 0) + 1):
            raise InputError("this is the last round")
        return self.goto(number)

    def back(self) -> Stop:
        if (stop := self.here).client:
            return self._beside(stop, -1)
        if stop.round_id == 1:
            raise InputError("this is the first round")
        return self.goto(stop.round_id - 1)

    def step_in(self, client: str | None = None) -> Stop:
        stop = self.here
        if client and self._known([client])[0] not in stop.cohort:
            raise InputError(f"{client} was not drawn for round {stop.round_id}")
        self.stop = replace(stop, client=client or stop.client or stop.cohort[0], breakpoint=None)
        return self.stop

    def step_out(self) -> Stop:
        self.stop = replace(self.here, client=None, breakpoint=None)
        return self.stop

    def pause(self) -> None:
        """Keep the server from closing rounds until `resume`, or until this debugger ends."""
        if not steering.is_live(self.folder):
            raise InputError(f"{self.folder.path} is not running")
        self._pause.enter_context(steering.paused(self.folder))
        self.is_paused = True

    def resume(self) -> Stop | None:
        """End a pause, and go to the newest round."""
        self._unpause()
        return self.goto(self.rounds) if self.refresh() else None

    def evaluate(
        self, clients: Iterable[str] | None = None, without: Iterable[str] = (), *, mean: bool = False
    ) -> dict[str, Any]:
        """Aggregate some of the round's models under the task's rules, or by their plain `mean`, and score that.

        By default: all that were usable, but for the removed and the barred. Inside a round: the mean of those so far.
        Under secure aggregation it takes whole sums, which can be named as `group-0`.
        """
        stop = self.here
        one = self.timeline.round(stop.round_id)
        left_out, groups = set(self._known(without, group_members(self.timeline))), open_groups(self.timeline, one)
        if clients is not None:
            clients = [clients] if isinstance(clients, str) else list(clients)
            if unopened := [name for name in group_members(self.timeline) if name in clients and name not in groups]:
                raise InputError(f"{unopened[0]} has no open sum in round {one.number}")
            chosen = self._known(clients, groups)
        elif stop.client and not self.timeline.task.secure:
            chosen, mean = in_node_order({*one.usable} & {*stop.cohort[: stop.cohort.index(stop.client) + 1]}), True
        else:
            chosen = one.usable
        left_out.update([*self.removed, *self.timeline.barred] if clients is None else ())
        chosen = [client for client in chosen if client not in left_out]
        require_whole(groups, set(chosen))
        return self._reaggregator.evaluate(one, chosen, mean)

    def localize(self, method: str = "default", faults: int | None = None) -> Localisation:
        model = self._scenario.model if self._given_scenario else None
        found = localize_round(self.timeline, self.here.round_id, method, faults, model)
        self._last_traced = None
        return found

    def trace(self, inputs: "Inputs", reference: "Inputs | None" = None) -> "TraceReport":
        """Find who taught the last model its mistakes on these inputs, as `fedwitness.trace` does."""
        from ..forensics.trace import TraceOptions, trace_run

        self.refresh()
        options = TraceOptions(reference, scenario=self._scenario if self._given_scenario else None)
        found = trace_run(self._await_task(), inputs, options)
        self._last_traced = found.accused
        self._ever_traced.update(found.accused_clients)
        return found

    @property
    def accused(self) -> list[str]:
        """Whom the last trace accused or, if localisation was asked since, whom that accuses in this round."""
        return self.here.accused if self._last_traced is None else list(self._last_traced)

    @property
    def first_accused_round(self) -> int | None:
        """The first round with an update of a removed client that a trace accused. `restart` goes back to it."""
        clients = self._ever_traced.intersection(self.removed)
        return next((one.number for one in self.timeline.rounds if not clients.isdisjoint(one.models)), None)

    def remove(self, *clients: str) -> None:
        """Leave these clients, or groups of a secure run, out of `evaluate` and `restart`. The run is not touched."""
        self.removed = in_node_order({*self.removed, *self._whole_groups(clients)})

    def restore(self, *clients: str) -> None:
        self.removed = in_node_order({*self.removed} - {*self._whole_groups(clients or self.removed)})

    def restart(
        self, reason: str = "", out: PathLike | None = None, *, once: bool = False, watch: Emit = ignore
    ) -> "RunResult":
        """Close this round again without `removed`, and train on in a new folder. A live run is stopped first.

        If a trace accused one of them, it goes back to that client's first round, so that nothing it taught is kept.
        With `once`, it stays at this round, and they take part in later ones.
        """
        from .restarting import restart

        self.refresh()
        if self._await_task().task.secure:
            raise InputError(NO_RESTART)
        if not self._given_scenario and (tracking := self._scenario.tracking) and tracking.uri:
            raise InputError(
                f"the run's scenario would log to {tracking.uri}, with your MLflow credentials. "
                f"If you trust it, start the debugger with --scenario {self.folder.scenario}"
            )
        first = None if once else self.first_accused_round
        number = min(first, self.stop.round_id if self.stop else first) if first else self.here.round_id
        one, reaggregator = self.timeline.round(number), self._reaggregator
        return restart(self.timeline, one, reaggregator, self.removed, once, reason, out, watch)

    @property
    def here(self) -> Stop:
        if self.stop is None:
            raise InputError("the debugger stands before the first round. Go to one with next, goto or continue.")
        return self.stop

    @cached_property
    def _scenario(self) -> "Scenario":
        from ..forensics.run_scenario import read_scenario

        return read_scenario(self.folder, self._given_scenario)

    @cached_property
    def _reaggregator(self) -> "Reaggregator":
        from .reaggregation import Reaggregator

        given = self._given_scenario or self.folder.scenario
        return Reaggregator(
            self._scenario, "scenario" if isinstance(given, Mapping) else str(given), self._await_task()
        )

    def _at(self, number: int) -> Stop:
        one = self.timeline.round(number)
        assert one.closing_record
        closing, before = _fields(one.closing_record), dict[str, float]()
        metrics = self._figures(number)
        for earlier in range(number - 1, -1, -1):  # The server may score only every so many rounds.
            figures = self._figures(earlier) if earlier else self._starting_figures()
            before = {name: value for name, value in figures.items() if value is not None} | before
            if all(name in before for name, value in metrics.items() if value is not None):
                break
        answers = {client: _fields(answer) for client, answer in one.answers.items()}
        findings, accused = partial(self._findings_of, number), partial(self._accused_in, number)
        opening, reasons, groups = (
            _fields(one.global_record),
            exclusion_reasons(one),
            group_rounds(self.timeline.task, one),
        )
        witnesses = {holder: dict.fromkeys(call.record.witnesses, "silent") for holder, call in one.calls.items()}
        for holder, reports in one.reports.items():
            witnesses[holder].update((witness, report.record.outcome) for witness, report in reports.items())
        return Stop(
            number, None, opening, closing, answers, metrics, before, reasons, groups, witnesses, findings, accused
        )

    def _starting_figures(self) -> dict[str, float | None]:
        """Return the scores of the model that the task started from. Only `start_from` gives any."""
        counts = ("round", "included", "excluded", "seconds", *COSTS)
        return {name: value for name, value in self._metrics.get(0, {}).items() if name not in counts}

    def _figures(self, number: int) -> dict[str, float | None]:
        closing = self.timeline.round(number).closing_record
        assert closing
        unmeasured = dict.fromkeys(
            [self.timeline.task.metric, "accuracy", "loss", *next(iter(self._metrics.values()), ())]
        )
        return (
            unmeasured
            | self._metrics.get(number, {})
            | {
                "reported_training_accuracy": closing.record.training_accuracy,
                "reported_test_accuracy": closing.record.test_accuracy,
                "reported_training_loss": closing.record.training_loss,
                "included": len(closing.record.included),
                "excluded": len(closing.record.excluded),
            }
        )

    def _findings_of(self, number: int) -> list[Finding]:
        if number > self._findings[0]:
            closed, rules = self.timeline.closed, self._scenario.rules if self._given_scenario else []
            secret = self.folder.secret if self._given_scenario and self.folder.secret.exists() else None
            report = audit(self.folder.path, rules=rules, secret=secret, verified=self._reader.blocks)
            self._findings = closed, [*report.findings, *report.unchecked, *report.notes]
        one = self.timeline.round(number)
        tasks = {signed.record.task_id for signed in (one.global_record, one.closing_record) if signed}
        return [finding for finding in self._findings[1] if finding.round_id == number and finding.task_id in tasks]

    def _accused_in(self, number: int) -> list[str]:
        return localize_round(self.timeline, number, history=self._judged).accused

    def _beside(self, stop: Stop, step: int) -> Stop:
        place = stop.cohort.index(stop.client or "") + step
        if not 0 <= place < len(stop.cohort):
            raise InputError(f"this is the round's {'last' if step > 0 else 'first'} client. Step out to leave it.")
        return self.step_in(stop.cohort[place])

    def _await_round(self, number: int) -> bool:
        while number > self.rounds and number > self.refresh():
            if not self.is_live:
                return False
            self._unpause()
            time.sleep(POLL_SECONDS)
        return True

    def _await_task(self) -> Timeline:
        while not self.timeline.tasks and self.is_live:
            time.sleep(POLL_SECONDS)
            self.refresh()
        return self.timeline

    def _unpause(self) -> None:
        self._pause.close()
        self.is_paused = False

    def _known(self, clients: Iterable[str], groups: Mapping[str, list[str]] | None = None) -> list[str]:
        """Check the names, and put in its clients for the name of each of `groups`."""
        self._await_task()
        given, known, groups = (
            {clients} if isinstance(clients, str) else set(clients),
            self.timeline.clients,
            groups or {},
        )
        if strangers := given.difference(known, groups):
            advice = suggestion(min(strangers), [*groups, *known][:50])
            raise InputError(f"there is no client{' or group' if groups else ''} {min(strangers)!r:.80}. {advice}")
        return in_node_order(given.intersection(known).union(*(groups[name] for name in given.difference(known))))

    def _whole_groups(self, names: Iterable[str]) -> list[str]:
        clients = self._known(names, groups := group_members(self._await_task()))
        require_whole(groups, set(clients))
        return clients


def _fields(signed: Signed[Any]) -> dict[str, Any]:
    return {**signed.record.model_dump(), "block": signed.block, "tx_id": signed.tx_id}


def debug(run: PathLike, scenario: "Source | None" = None) -> Debugger:
    """Attach to a run, finished or live. Use it in a `with` block."""
    return Debugger(run, scenario)
