"""A client's part in the surveys of a server with no data."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from fedwitness.chaincode import records
from fedwitness.chaincode.refusal import Refusal, parse
from fedwitness.fl_nodes.algorithms.secure import small_sums
from fedwitness.fl_nodes.algorithms.secure.primitives import KeyPair
from fedwitness.fl_nodes.data.notes import some
from fedwitness.fl_nodes.data.sets.table import Csv
from fedwitness.fl_nodes.data.survey.agreement import Agreement, NoResult, Objection
from fedwitness.fl_nodes.data.survey.own_table import OwnTable
from fedwitness.fl_nodes.data.survey.statistics import WIDTH, flattened
from fedwitness.fl_nodes.defenses.privacy import GaussianMechanism
from fedwitness.fl_nodes.nodes.task_view import TaskView

from ..errors import BadSetting, RunFailed
from ..experiment.data import share_data
from ..plugins.experiments import DATA
from .client_role import ClientRole
from .own_setup import OwnSetup
from .runtime import DeployedClient
from .server_finder import latest_task
from .survey_view import Surveys, SurveyView


class SurveyClient:
    """Answers the surveys before a task. It stores nothing, and a client that restarts goes on from the ledger."""

    def __init__(self, role: ClientRole, own: OwnSetup) -> None:
        self._role, self._own = role, own
        self._config, self._gateway, self._status = role.config, role.gateway, role.status
        self._owner_key = role.admission.server_key
        self._surveys = Surveys(role.gateway, role.task_id, self._owner_key)
        self._steps: tuple[SurveyView, Iterator[None]] | None = None

    def answer(self) -> None:
        """Take the latest survey as far as the others' answers allow, if this silo is in it. Call it again and again.

        Raises `BadSetting`, after an objection on the ledger, if the silo cannot take part.
        """
        if self._surveys.task_id != self._role.task_id:
            self._surveys = Surveys(self._gateway, self._role.task_id, self._owner_key)
        if (view := self._surveys.latest()) is None:
            return
        if view.keys.get(self._config.name) != self._gateway.signer.identity.public_key:
            return  # Its key was replaced, so the server opens another survey.
        if not self._steps or self._steps[0] is not view:
            self._steps = view, self._take_part(view)
        try:
            next(self._steps[1], None)
        except Objection as objection:
            self._object(view, objection.reason, objection.column)
            self._role.calls.leaving()
            raise BadSetting(objection.key, str(objection)) from None
        except NoResult as error:
            self._status.log(f"warning: {view.id} has no result, so it waits for another: {error}")

    def check(self, task: records.Task) -> None:
        """Check the task of a server with no data.

        The units are compared too: this silo or its file may have come after the survey, and `start_from` has none.
        """
        encoding, reference = task.model.encoding, task.survey
        if reference:
            self._require_result(encoding, reference)
        if encoding and (reference or task.score_every):
            was_surveyed = bool(reference and self._config.name in reference.silos)
            try:
                self._table.compare_with(encoding, self._config.units_checked, was_surveyed=was_surveyed)
            except Objection as objection:
                raise BadSetting(objection.key, str(objection)) from None

    def _require_result(self, encoding: records.Encoding | None, reference: records.SurveyReference) -> None:
        if encoding is None or records.encoding_digest(encoding) != reference.sha256:
            raise RunFailed(f"the task's encoding is not the one that it names as the result of {reference.survey_id}")
        if not self._may_be_confirmed(reference):
            raise RunFailed(f"the task's encoding is not the one that the silos confirmed in {reference.survey_id}")

    def _may_be_confirmed(self, reference: records.SurveyReference) -> bool:
        """Whether all the survey's silos confirmed this digest. Only one of them can ask, and others pass."""
        try:
            view = SurveyView(self._gateway, reference.survey_id, self._owner_key)
        except Refusal as refusal:
            if refusal.reason != "not-a-member":
                raise
            return True
        confirmed = [answer.sha256 for answer in view.answers(records.SurveyConfirmation).values()]
        return confirmed == [reference.sha256] * len(view.keys)

    @cached_property
    def _table(self) -> OwnTable:
        config, scenario, data = self._config, self._own.scenario, self._own.data
        if scenario.data.name != "csv" or scenario.data.shaper:
            raise Objection("not-a-table", None, "data", "the server has no data, so every silo needs a csv table")
        table, train = DATA.build(scenario.data, Csv), data.train
        if config.share or scenario.data.samples_per_client:
            train = train[share_data(scenario, data)[config.share.number if config.share else 0].train]
        return OwnTable(data, train, [table.label] if isinstance(table.label, str) else table.label, table.categorical)

    def _take_part(self, view: SurveyView) -> Iterator[None]:
        """Go through a survey's steps, and yield whenever one lacks an answer."""
        name, survey = self._config.name, view.survey
        objections = view.answers(records.SurveyObjection)
        if name in objections or name in view.answers(records.SurveyConfirmation):
            return
        self._require_allowed_sum(view)
        table = self._table
        table.require_fit(survey)
        if objections:  # Only now, so that all silos hear of their own faults at once.
            return
        own = table.description(survey)
        # Other statistics get another key, so that no mask ever hides two vectors.
        content = records.digest_of([own, {column: repr(sums) for column, sums in table.sums.items()}])
        pair = KeyPair(bytes.fromhex(self._gateway.signer.secret(f"survey {view.tx_id} {content}")))
        if (earlier := view.answers(records.SurveyDescription).get(name)) and earlier.key != pair.public:
            self._object(view, "changed", None)
            return
        self._status.log(f"it describes its table in {view.id}, with {some(survey.silos)}")
        if any(isinstance(defense, GaussianMechanism) for defense in self._own.defenses):
            self._status.log("warning: a survey adds no noise, so this silo's ε does not cover what it shows there")
        self._send(view, "surveyDescribe", records.SurveyDescription, key=pair.public, **own)
        yield from _until_all(view, records.SurveyDescription)

        descriptions = view.answers(records.SurveyDescription)
        agreement = Agreement(survey, descriptions)
        if name in agreement.misfits:
            raise agreement.misfits[name]
        if agreement.misfits:
            self._status.log(f"it waits for a new survey, since {some(list(agreement.misfits))} cannot take part")
            return
        table.require_known_values(agreement)
        keys = [descriptions[silo].key for silo in survey.silos]
        if descriptions[name].key != pair.public or len(set(keys)) < len(keys):
            raise NoResult("the keys for its masks are not one of each silo")
        vector = flattened([table.sums[column] for column in agreement.summed])
        purpose = "survey", view.tx_id, records.digest_of(agreement.summed)
        masked = small_sums.masked(vector, WIDTH, pair.public, keys, pair.agree, *purpose)
        self._send(view, "surveySum", records.SurveySums, masked=masked)
        yield from _until_all(view, records.SurveySums)

        totals = agreement.totals(view.answers(records.SurveySums))
        for note in table.compare_units(totals, self._config.units_checked):
            self._status.log(f"data: {note}")
        sha256 = records.encoding_digest(agreement.encoding(totals))
        self._send(view, "surveyConfirm", records.SurveyConfirmation, sha256=sha256)
        self._status.log(f"it has confirmed the result of {view.id}")

    def _require_allowed_sum(self, view: SurveyView) -> None:
        config, nothing = self._config, "Nothing about its data was sent."
        if len(view.keys) < config.floor:
            problem = f"the server's survey would sum {len(view.keys)} silos, and this one asks for {config.floor}"
            raise Objection("too-few", None, "secure_aggregation.min_clients", f"{problem}. {nothing}")
        # The last task shows which keys of its peers have handed over to new ones.
        last = config.peers and latest_task(self._gateway, self._role.admission.task_id)
        accepts = DeployedClient(
            config.peers, TaskView(self._gateway, last, self._owner_key) if last else None
        ).accepts_peer
        if others := [silo for silo, key in view.keys.items() if silo != config.name and not accepts(key)]:
            problem = f"the server's survey would sum it with {some(others)}, whose fingerprints are not listed here"
            raise Objection("not-a-peer", None, "peers", f"{problem}. {nothing}")

    def _object(self, view: SurveyView, reason: records.ObjectionReason, column: str | None) -> None:
        column = column and column[: records.MAX_CELL_LENGTH]
        self._send(view, "surveyObject", records.SurveyObjection, reason=reason, column=column)

    def _send(self, view: SurveyView, method: str, kind: type[records.SurveyAnswer], **fields: Any) -> None:
        fields |= {"task_id": view.id, "node_id": self._config.name, "survey_tx_id": view.tx_id}
        try:
            record = parse(kind, fields)
        except Refusal as refusal:
            raise Objection("columns", None, "data", f"the table is too large for a survey ({refusal})") from None
        self._gateway.submit(method, record)


def _until_all(view: SurveyView, kind: type[records.SurveyAnswer]) -> Iterator[None]:
    while len(view.answers(kind)) < len(view.keys):
        yield
