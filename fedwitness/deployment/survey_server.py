"""A server with no data: it has the silos agree on their tables, and builds its model from the result."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from fedwitness.chaincode import records
from fedwitness.chaincode.refusal import Refusal, parse
from fedwitness.fl_nodes.data import meaning
from fedwitness.fl_nodes.data.notes import some
from fedwitness.fl_nodes.data.sets.table import Csv
from fedwitness.fl_nodes.data.survey.agreement import Agreement, NoResult, listed_values, renamed_labels
from fedwitness.fl_nodes.data.tables.spelling import folded
from fedwitness.fl_nodes.data.targets import OBJECTIVES
from fedwitness.fl_nodes.defenses.base import Rule
from fedwitness.fl_nodes.defenses.privacy import ClientDp, DpSgd
from fedwitness.ledger_gateway.client import GatewayClient
from fedwitness.network.consortium import SERVER

from ..errors import BadSetting, RunFailed
from ..experiment.start_from import read_source
from ..experiment.training import objective_of
from ..plugins.experiments import DATA
from ..plugins.files import public_name
from ..scenarios.rule_checks import build_rules
from ..scenarios.schema import Scenario
from .membership import LOOK_SECONDS, Registry
from .status import Status
from .survey_view import Surveys, SurveyView

Answer = TypeVar("Answer", bound=records.SurveyAnswer)

_OBJECTIONS: dict[records.ObjectionReason, str] = {
    "too-few": "it requires sums of more silos",
    "not-a-peer": "another silo is not among its peers",
    "not-a-table": "its data is not a table",
    "objective": "its config has another objective",
    "columns": "its columns do not fit",
    "values": "its values do not fit",
    "rare-class": "it has a class that is too rare to be named. List them all under data.values",
    "units": "its unit seems to be another than the others'",
    "scale": "the agreed scale does not suit its values",
    "changed": "its data has changed since it answered",
}


@dataclass(frozen=True)
class Agreed:
    """The encoding of a server with no data, and the survey that gave it. `members` have just confirmed it."""

    encoding: records.Encoding
    reference: records.SurveyReference | None
    members: list[records.Member] | None


def has_no_data(scenario: Scenario) -> bool:
    """Whether a server with this scenario has no rows: its data is a table with no path."""
    data = scenario.data
    return data.name == "csv" and not (data.path or data.downloader or data.shaper)


def check_without_data(scenario: Scenario) -> None:
    """Raise `BadSetting` for whatever a server with no data cannot do."""
    rules, entries = build_rules(scenario), [*scenario.defenses, scenario.server.aggregator]
    keys = [*(f"defenses.{n}" for n in range(len(scenario.defenses))), "server.aggregator"]
    on_server: list[Rule] = [*rules.defenses, rules.aggregator]
    needy = [
        (key, entry)
        for key, entry, rule in zip(keys, entries, on_server, strict=True)
        if rule.root_samples or type(rule).server_samples is not Rule.server_samples
    ]
    for key, entry in (*needy, *((f"metrics.{n}", metric) for n, metric in enumerate(scenario.metrics))):
        problem = f"{public_name(entry.name)} needs rows of the server's own, and without data.path it has none"
        raise BadSetting(key, f"{problem}. Remove it, or give the server a table.")
    if any(isinstance(defense, ClientDp | DpSgd) for defense in rules.defenses):
        for key in (key for key in ("stop_at", "stop_at_accuracy") if getattr(scenario, key) is not None):
            problem = "silos that add privacy noise give no score, and without data.path the server has none"
            raise BadSetting(key, f"{problem}. Remove this key.")
    if not 2 <= scenario.clients.count <= records.MAX_SUMMED:
        raise BadSetting("clients.count", f"a server with no data starts with 2 to {records.MAX_SUMMED} clients")
    _terms(scenario)


def agree_on_data(
    scenario: Scenario,
    task_id: str,
    await_members: Callable[[Callable[[], object]], list[records.Member]],
    gateway: GatewayClient,
    registry: Registry,
    status: Status,
) -> Agreed:
    """Survey the clients' tables until all have confirmed one encoding. After a restart, the last survey goes on.

    A silo that objects, leaves or is removed leads to a new survey. `await_members` returns the clients for one, and
    calls its argument while it waits for them.
    """
    surveys = Surveys(gateway, task_id, own_key := gateway.signer.identity.public_key)
    surveyor = _Surveyor(gateway, registry, status, scenario.server.round_timeout)
    terms: dict[str, Any] = _terms(scenario) | {"node_id": SERVER, "public_key": own_key}

    def survey_that_stands() -> SurveyView | None:
        return view if (view := surveys.latest()) and not surveyor.hear_objections(view) else None

    while True:
        survey_that_stands()  # So that a silo which has objected is not counted.
        members, view = await_members(survey_that_stands)[: records.MAX_SUMMED], survey_that_stands()
        if len(members) < 2:
            status.set_state("awaiting clients", "A survey needs two. Admit another to go on.")
            time.sleep(LOOK_SECONDS)
        elif not view or view.survey != records.Survey(task_id=view.id, members=members, **terms):
            gateway.submit("surveyOpen", records.Survey(task_id=surveys.next_id, members=members, **terms))
        elif agreed := surveyor.follow(view):
            status.log(f"the silos have agreed on their data in {view.id}: {_described(agreed.encoding)}")
            return agreed


def inherited_data(scenario: Scenario, earlier: records.Task | None) -> Agreed | None:
    """Return the encoding of the `earlier` task, or else of the run that `start_from` names. No survey is due then."""
    task = earlier or ((source := read_source(scenario)) and source.task)
    if not task:
        return None
    encoding = task.model.encoding
    if not (encoding and encoding.meaning and task.model.input_shape == [len(encoding.feature_mean)]):
        raise BadSetting("data.path", f"{task.task_id} was not trained on a table, so the server needs data")
    if task.targets != objective_of(scenario).targets:
        raise BadSetting("objective", f"{task.task_id} was trained for {OBJECTIVES[task.targets]}")
    return Agreed(encoding, task.survey if earlier else None, None)


def _terms(scenario: Scenario) -> dict[str, Any]:
    """Return what a survey takes from the server's config. The other keys of `data` are about files."""
    table, targets = DATA.build(scenario.data, Csv), objective_of(scenario).targets
    if targets not in table.possible_targets:
        raise BadSetting("objective", "a server with no data needs classification, regression or multi-label")
    labels = [table.label] if isinstance(table.label, str) else table.label
    listed = (table.values or {}).items()
    terms = {
        "targets": targets,
        # The defaults say nothing, so that a server need not know the columns.
        "label": None if table.label == Csv.label else list(map(folded, labels)),
        "categorical": list(map(folded, table.categorical)) or None,
        "ignore": list(map(folded, table.ignore)),
        "values": {folded(name): listed_values(values) for name, values in listed if values and name != table.group},
        "relabelled": renamed_labels(table.relabel or {}),
    }
    try:
        parse(records.SurveyTerms, terms)
    except Refusal as refusal:
        raise BadSetting("data", f"a survey cannot hold this ({refusal})") from None
    return terms


class _Surveyor:
    """Waits for the answers to a survey, and sets aside the silos that hold it up."""

    def __init__(self, gateway: GatewayClient, registry: Registry, status: Status, timeout: float) -> None:
        self._gateway = gateway
        self._registry = registry
        self._status = status
        self._timeout = timeout
        self._heard: set[tuple[str, str]] = set()

    def hear_objections(self, view: SurveyView) -> bool:
        """Log each new objection, and stop counting its silo. Return whether the survey has any."""
        objections = view.answers(records.SurveyObjection)
        for silo, objection in objections.items():
            if (view.id, silo) not in self._heard:
                self._heard.add((view.id, silo))
                where = "" if objection.column is None else f" in the column {objection.column!r:.80}"
                self._status.log(f"{silo} objects to {view.id}{where}: {_OBJECTIONS[objection.reason]}")
                self._registry.set_aside(silo, "its config does not fit the task, and its own log says why")
        return bool(objections)

    def follow(self, view: SurveyView) -> Agreed | None:
        """Return the survey's result, or None if a silo has objected, has gone or has let a step time out."""
        self._status.set_state("awaiting the survey", f"It has asked {some(view.survey.silos)} in {view.id}.")
        if not (descriptions := self._await(view, records.SurveyDescription)):
            return None
        agreement = Agreement(view.survey, descriptions)
        if not (sums := self._await(view, records.SurveySums, lambda: list(agreement.misfits))):
            return None
        try:
            encoding = agreement.encoding(agreement.totals(sums))
        except NoResult as error:
            advice = "Some silo sent a false answer, and masks hide which. Another set of silos gets a new survey."
            raise RunFailed(f"{view.id} has no result: {error}. {advice}") from None
        if not (confirmations := self._await(view, records.SurveyConfirmation)):
            return None
        sha256 = records.encoding_digest(encoding)
        if others := [silo for silo, answer in confirmations.items() if answer.sha256 != sha256]:
            raise RunFailed(f"{some(others)} confirmed a result that {view.id} does not give. Remove them to go on.")
        reference = records.SurveyReference(survey_id=view.id, sha256=sha256, silos=view.survey.silos)
        return Agreed(encoding, reference, view.survey.members)

    def _await(
        self, view: SurveyView, kind: type[Answer], misfits: Callable[[], list[str]] = list
    ) -> dict[str, Answer] | None:
        """Wait for every silo's answer. If there are `misfits`, the others rightly send none."""
        clock, lacking = self._gateway.clock, partial(view.lacking, kind)
        deadline = clock() + self._timeout
        with self._status.awaiting("survey answer", lacking, clock=clock, patience=self._timeout):
            while len(answers := view.answers(kind)) < len(view.keys):
                calling = {member.node_id: member.public_key for member in self._registry.waiting()}
                if self.hear_objections(view) or not view.keys.items() <= calling.items():
                    return None
                if clock() > deadline:
                    for silo in misfits() or lacking():
                        self._registry.set_aside(silo, f"it has not answered {view.id} within round_timeout")
                    return None
                time.sleep(LOOK_SECONDS)
        return answers


def _described(encoding: records.Encoding) -> str:
    count = len(encoding.feature_mean)
    features, outputs = encoding.meaning[:count], encoding.meaning[count : count + encoding.classes]
    columns = list(dict.fromkeys(map(meaning.column_of, features)))
    return f"{count} features from {_quoted(columns)}, to predict {_quoted(outputs)}"


def _quoted(texts: list[str]) -> str:
    return some([f"{text!r:.80}" for text in texts])
