"""Checks that a round can be restarted, before a live run is stopped for it."""

import itertools
import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from fedwitness.chaincode import records
from fedwitness.fl_nodes.defenses.base import Defense, has_step
from fedwitness.fl_nodes.defenses.privacy import GaussianMechanism
from fedwitness.fl_nodes.events import Emit
from fedwitness.fl_nodes.history import Round
from fedwitness.fl_nodes.nodes.state import StateLost, kept_through

from ..errors import BadSetting, InputError, at
from ..experiment.data import earlier_defaults
from ..extras import needing
from ..forensics.run_scenario import stored_scenario
from ..plugins.digests import content_digest
from ..plugins.files import public_name
from ..plugins.kind import Kind
from ..plugins.object_names import OBJECT_NAME
from ..plugins.parameters import Text, named_files, with_texts
from ..plugins.rules import DEFENSE
from ..runs.folder import PathLike
from ..runs.repair import Repair
from ..runs.stored_ledger import tasks_in_scope
from ..runs.timeline import Timeline
from ..scenarios.own_code import KINDS, entries_at
from ..scenarios.rule_checks import check_new_task, check_rules
from ..scenarios.schema import Scenario
from ..settings.groups import PlugIn
from ..simulation.resuming import Start
from ..simulation.run_result import RunResult
from ..simulation.runner import run_scenario
from .reaggregation import Reaggregator

MAX_REASON = 256


def restart(
    timeline: Timeline,
    one: Round,
    reaggregator: Reaggregator,
    removed: list[str],
    once: bool,
    reason: str,
    out: PathLike | None,
    watch: Emit,
) -> RunResult:
    """Close the round again without the `removed` clients, in a new run folder, and train on from there."""
    folder, scenario, record = timeline.folder, reaggregator.scenario, one.global_record.record
    if len(reason) > MAX_REASON or not reason.isprintable():
        raise InputError(f"the reason goes on the ledger, so it is one line of at most {MAX_REASON} characters")
    if once and (undrawn := set(removed).difference(record.cohort)):
        raise InputError(f"{min(undrawn)} was not drawn for round {one.number}, so removing it once would do nothing")
    gone = set(timeline.barred)
    barred = gone if once else gone.union(removed)
    without = {*removed, *gone, *(client for client, why in one.excluded.items() if why == "removed")}
    parent = records.Parent(
        task_id=record.task_id,
        round_id=one.number,
        sha256=record.sha256,
        reason=reason or "restarted from the debugger",
        without=records.in_node_order(without.intersection(record.cohort)),
    )
    _check_folder(timeline, one.number, scenario)
    try:
        _check_unchanged(scenario, timeline)
        _check_scenario(scenario, scenario.clients.count - len(barred), timeline)
    except BadSetting as error:
        raise reaggregator.origin.blame(error) from None
    source = folder.path.resolve()
    out = out or next(path for n in itertools.count(1) if not (path := Path(f"{source}-repair-{n}")).exists())
    if Path(out).expanduser().resolve().is_relative_to(source):
        raise InputError(f"a restart leaves {folder.path} as it is. Choose an --out outside it.")
    repair = Repair(run=str(source), parent=parent, barred=records.in_node_order(barred))
    return run_scenario(scenario, reaggregator.origin, out, watch, repair)


def _check_folder(timeline: Timeline, number: int, scenario: Scenario) -> None:
    folder = timeline.folder
    if not os.access(folder.keys, os.R_OK):
        raise InputError(f"a restart signs with the run's own keys, and {folder.keys} is missing or is not yours")
    defenses = [DEFENSE.build(entry, Defense) for entry in scenario.defenses]
    if any(isinstance(defense, GaussianMechanism) for defense in defenses):
        raise InputError("a restart would add the same noise to other updates, which undoes the privacy of this run")
    if not folder.memory.is_dir() and (scenario.attacks or any(has_step(d, "on_client") for d in defenses)):
        raise InputError(f"an earlier release made {folder.path}, and did not keep its plug-ins' state. Run it again.")
    try:
        kept_through(folder.memory, number)
    except StateLost as error:
        raise InputError(f"round {number} cannot be restarted, since {error}") from None
    for earlier in timeline.rounds[:number]:
        for record in (earlier.global_record.record, *earlier.local_records(earlier.usable)):
            timeline.file(record.sha256, record.node_id)
            if record.payload:
                timeline.file(record.payload.sha256, record.node_id)


def _check_unchanged(scenario: Scenario, timeline: Timeline) -> None:
    """Compare what the inherited history depends on, but the ledger does not declare. Files may have moved."""
    if scenario.clients.count != len(timeline.clients):
        raise BadSetting("clients.count", f"the run had {len(timeline.clients)} clients")
    stored, digests = stored_scenario(timeline.folder), {}
    if scenario.client_ids != stored.client_ids or records.in_node_order(scenario.client_ids) != timeline.clients:
        raise BadSetting("clients.names", "the run had other names, or had them in another order")
    stored = stored.model_copy(update={"data": stored.data.model_copy(update=earlier_defaults(stored.data))})
    with suppress(BadSetting):  # An early run has none.
        digests = Start.read(timeline.folder).files
    differs = f"it differs from that of {timeline.folder.scenario}, and a restart cannot change it"
    for key in "data", "data.partition", "attacks", "metrics":
        then, now = entries_at(stored, key), entries_at(scenario, key)
        with at(section := key.partition(".")[0]):
            is_same = len(then) == len(now) and all(map(partial(_is_same, KINDS[key], digests), then, now))
        if not is_same:
            raise BadSetting(section, differs)
    if stored.extra != scenario.extra:
        raise BadSetting("extra", differs)


def _is_same(kind: Kind, digests: dict[str, str | None], stored: PlugIn, entry: PlugIn) -> bool:
    """Whether only the places of its files differ. The code that `stored` names is not loaded."""
    if public_name(stored.name) != public_name(entry.name):
        return False
    if OBJECT_NAME.fullmatch(stored.name) and stored.name != entry.name:  # Its name holds its digest.
        return False
    files = named_files(kind, entry)

    def moved(text: Text) -> str:
        if not (file := files.get(text.key)) or file.name != Path(text.value).name:
            return text.value
        if text.value in digests and digests[text.value] != content_digest(file):
            raise BadSetting("", f"{file} has changed, and a restart needs it as it was")
        return str(file)

    stored = stored.model_copy(update={"name": entry.name})
    keys = set(type(entry).model_fields) - {"path", "partition", "downloader", "shaper"}
    is_same_entry = all(getattr(stored, key) == getattr(entry, key) for key in keys)
    # A parameter that the plug-in has gained since had its default.
    then = kind.defaults(kind.find(entry.name)) | with_texts(kind, stored, moved)
    return is_same_entry and then == with_texts(kind, entry, lambda text: str(files.get(text.key, text.value)))


def _check_scenario(scenario: Scenario, members: int, timeline: Timeline) -> None:
    folder = timeline.folder
    if members < scenario.server.min_clients:
        raise BadSetting("server.min_clients", f"it is {scenario.server.min_clients}, and {members} would be left")
    fewer = scenario.clients.model_copy(update={"count": members, "per_round": min(members, scenario.cohort_size)})
    check_rules(left := scenario.model_copy(update={"clients": fewer}))
    if timeline.task.rules_version > 1:
        check_new_task(left)
    if (tasks_in_scope(folder) is not None) != (scenario.ledger.name == "fabric"):
        raise BadSetting("ledger", "the run was on the other kind of ledger")
    if scenario.ledger.name == "fabric":
        with needing("fabric"):
            from ..experiment.channel import check_channel_of
        check_channel_of(scenario.ledger, folder)
