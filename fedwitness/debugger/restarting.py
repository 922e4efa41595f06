"""Checks that a round can be restarted, before a live run is stopped for it."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from fedwitness.chaincode import records
from fedwitness.fl_nodes.defenses.base import Defense, has_step
from fedwitness.fl_nodes.defenses.privacy import ClientDp, ServerDp
from fedwitness.fl_nodes.memory import Forgotten, kept_through

from ..errors import BadSetting, InputError
from ..extras import needing
from ..plugins.files import public_name
from ..plugins.rules import DEFENSE
from ..run_folder import PathLike, RunFolder
from ..running.repair import Repair
from ..running.runner import RunResult, Watcher, run_scenario
from ..scenarios.rule_checks import check_rules
from ..scenarios.schema import Scenario
from ..settings.groups import PlugIn
from ..stored_ledger import tasks_in_scope
from ..timeline import Round, Timeline
from .bench import Bench, stored_scenario

MAX_REASON = 256


def restart(
    timeline: Timeline,
    one: Round,
    bench: Bench,
    removed: list[str],
    once: bool,
    reason: str,
    out: PathLike | None,
    watch: Watcher,
) -> RunResult:
    folder, scenario, opening = timeline.folder, bench.scenario, one.opening.record
    if len(reason) > MAX_REASON or not reason.isprintable():
        raise InputError(f"the reason goes on the ledger, so it is one line of at most {MAX_REASON} characters")
    if once and (undrawn := set(removed).difference(opening.cohort)):
        raise InputError(f"{min(undrawn)} was not drawn for round {one.number}, so removing it once would do nothing")
    gone = set(timeline.barred)
    barred = gone if once else gone.union(removed)
    without = {*removed, *gone, *(client for client, why in one.excluded.items() if why == "removed")}
    parent = records.Parent(
        task_id=opening.task_id,
        round_id=one.number,
        sha256=opening.sha256,
        reason=reason or "restarted from the debugger",
        without=records.in_node_order(without.intersection(opening.cohort)),
    )
    _check_folder(timeline, one.number, scenario)
    try:
        _check_unchanged(scenario, timeline)
        _check_scenario(scenario, scenario.clients.count - len(barred), folder)
    except BadSetting as error:
        raise bench.origin.blame(error) from None
    source = folder.path.resolve()
    out = out or next(path for n in itertools.count(1) if not (path := Path(f"{source}-repair-{n}")).exists())
    if Path(out).expanduser().resolve().is_relative_to(source):
        raise InputError(f"a restart leaves {folder.path} as it is. Choose an --out outside it.")
    repair = Repair(run=str(source), parent=parent, barred=records.in_node_order(barred))
    return run_scenario(scenario, bench.origin, out, watch, repair)


def _check_folder(timeline: Timeline, number: int, scenario: Scenario) -> None:
    folder, server = timeline.folder, timeline.task.node_id
    if not os.access(folder.keys, os.R_OK):
        raise InputError(f"a restart signs with the run's own keys, and {folder.keys} is missing or is not yours")
    defenses = [DEFENSE.build(entry, Defense) for entry in scenario.defenses]
    if any(isinstance(defense, ServerDp | ClientDp) for defense in defenses):
        raise InputError("a restart would add the same noise to other updates, which undoes the privacy of this run")
    if not folder.memory.is_dir() and (scenario.attacks or any(has_step(d, "on_client") for d in defenses)):
        raise InputError(f"an earlier release made {folder.path}, and did not keep its plug-ins' state. Run it again.")
    try:
        kept_through(folder.memory, number)
    except Forgotten as error:
        raise InputError(f"round {number} cannot be restarted, since {error}") from None
    for earlier in timeline.rounds[:number]:
        timeline.file(earlier.opening.record.sha256, server)
        for client in earlier.usable:
            timeline.file(earlier.models[client].record.sha256, client)


def _check_unchanged(scenario: Scenario, timeline: Timeline) -> None:
    """What the ledger does not declare, and the history that the repair inherits depends on. Files may have moved."""

    def settled(some: Scenario) -> dict[str, object]:
        def plain(entry: PlugIn) -> dict[str, object]:
            return entry.model_dump(exclude={"path", "partition", "downloader", "shaper"}) | {
                "name": public_name(entry.name)
            }

        lists: dict[str, Sequence[PlugIn]] = {
            "data": [some.data, some.data.partition],
            "attacks": some.attacks,
            "metrics": some.metrics,
        }
        return {key: list(map(plain, entries)) for key, entries in lists.items()} | {"extra": some.extra}

    if scenario.client_ids != timeline.clients:
        raise BadSetting("clients.count", f"the run had {len(timeline.clients)} clients")
    then, now = settled(stored_scenario(timeline.folder)), settled(scenario)
    if changed := [key for key in now if now[key] != then[key]]:
        raise BadSetting(
            changed[0], f"it differs from that of {timeline.folder.scenario}, and a restart cannot change it"
        )


def _check_scenario(scenario: Scenario, members: int, folder: RunFolder) -> None:
    if members < scenario.server.min_clients:
        raise BadSetting("server.min_clients", f"it is {scenario.server.min_clients}, and {members} would be left")
    fewer = scenario.clients.model_copy(update={"count": members, "per_round": min(members, scenario.cohort_size)})
    check_rules(scenario.model_copy(update={"clients": fewer}))
    if (tasks_in_scope(folder) is not None) != (scenario.ledger.name == "fabric"):
        raise BadSetting("ledger", "the run was on the other kind of ledger")
    if scenario.ledger.name == "fabric":
        with needing("fabric"):
            from ..running.on_fabric import check_channel_of
        check_channel_of(scenario.ledger, folder)
