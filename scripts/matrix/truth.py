"""Reads what really happened in a run: who attacked whom, what was refused, and the harm."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from fedwitness.attacks.base import CLIENT_HOOKS, SERVER_HOOKS, TRAFFIC_HOOKS, UPDATE_HOOKS, overridden
from fedwitness.attacks.registry import ATTACKS
from fedwitness.chaincode import records
from fedwitness.runs.entries import replay
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.stored_ledger import verified_blocks

from .runs import class_accuracies, metrics, summary

Act = dict[str, Any]
_Fates = dict[tuple[int, str], str]

_ON_OWN_WORK = (*UPDATE_HOOKS, "attack_record", "attack_vector")
_PASSIVE = ("read", "read-masked", "pick", "join")
_FALSE_RECORD = "a false record on the ledger"
# A client's fate in a round -> what it shows to have been prevented.
_PREVENTED = (
    {"record-refused": _FALSE_RECORD}
    | dict.fromkeys(("damaged", "wrong-digest"), "the use of a model that nobody signed")
    | dict.fromkeys(("too-large", *get_args(records.FileFault)), "the use of an unusable model")
)


@dataclass
class Truth:
    """What a run's attacks did. In `guilty`, None is the ledger's operator."""

    guilty: set[str | None] = field(default_factory=set)
    #: The clients that signed something with a false update, false data or false figures behind it.
    cheats: set[str] = field(default_factory=set)
    #: The attacked and the attacking clients.
    touched: set[str] = field(default_factory=set)
    #: Where the attacks are: on a "link", a "client" or the "server". Lying witnesses are not counted.
    places: set[str] = field(default_factory=set)
    #: What was prevented of each act that changed something, or None if it went through.
    prevented: list[str | None] = field(default_factory=list)
    harms: list[str] = field(default_factory=list)
    #: Models that were read. That changes nothing in the run, so it is not among `harms`.
    read: int = 0


def read_truth(folder: Path, clean: Path) -> Truth:
    truth, fates, actions = Truth(), _fates(folder), []
    for entry in json.loads((folder / "truth.json").read_text())["attacks"]:
        acts = [act for act in entry["acts"] if act["action"] not in _PASSIVE]
        if not (entry["acts"] if entry["name"] == "eavesdrop" else acts):
            raise ValueError(f"in {folder}, {entry['name']} never had its turn")
        _add(truth, entry, acts, fates)
        actions += [act["action"] for act in acts]
    truth.harms = _harms(folder, clean) + ["records erased"] * ("history" in actions)
    truth.read = actions.count("recover")
    return truth


def _add(truth: Truth, entry: dict[str, Any], acts: list[Act], fates: _Fates) -> None:
    attack, actors = ATTACKS[entry["name"]](), {act["node_id"] for act in acts}
    refused = {act["round_id"] for act in acts if act["action"] == "refused"}
    prevented = [_FALSE_RECORD if act["round_id"] in refused else _prevented(act, fates) for act in acts]
    truth.prevented += prevented
    if overridden(attack, CLIENT_HOOKS):
        truth.guilty |= actors
    if overridden(attack, _ON_OWN_WORK):
        truth.cheats |= {act["node_id"] for act, what in zip(acts, prevented, strict=True) if what != _FALSE_RECORD}
    truth.guilty |= {"server"} if overridden(attack, SERVER_HOOKS) else set()
    truth.guilty |= {None} if overridden(attack, ("attack_history",)) else set()
    if entry["name"] != "lying-witness":
        hooks = {"link": TRAFFIC_HOOKS, "client": CLIENT_HOOKS, "server": SERVER_HOOKS}
        truth.places |= {place for place in hooks if overridden(attack, hooks[place])}
    chooses = attack.reaches_all or any(act["action"] == "pick" for act in entry["acts"])
    truth.touched |= actors if chooses else set(entry["clients"])
    truth.touched |= {act["node_id"] for act in acts if act["action"] == "exclude"}


def _fates(folder: Path) -> _Fates:
    """Return what became of each client in each round."""
    fates: _Fates = {}
    for entry in replay(verified_blocks(RunFolder(folder)), None):
        match entry.transaction.record:
            case records.Decline() as decline:
                fates[decline.round_id, decline.node_id] = decline.reason
            case records.GlobalModel() as closing:
                for client, fate in (dict.fromkeys(closing.included, "included") | closing.excluded).items():
                    fates.setdefault((closing.round_id - 1, client), fate)
    return fates


def _prevented(act: Act, fates: _Fates) -> str | None:
    fate = fates.get((act["round_id"], act["node_id"]), "")
    if act["action"] in ("drop", "reset"):
        return "the loss of a model" if fate == "included" else None
    return _PREVENTED.get(fate)


def _harms(folder: Path, clean: Path) -> list[str]:
    rows, clean_last = metrics(folder), metrics(clean)[-1]
    last, harms = rows[-1], []
    if summary(folder).final_model != summary(clean).final_model:
        before = class_accuracies(clean)
        worst = min(accuracy - before[label] for label, accuracy in class_accuracies(folder).items())
        harms += [f"accuracy {last['accuracy'] - clean_last['accuracy']:+.3f}", f"worst class {worst:+.2f}"]
    elif lie := last["reported_test_accuracy"] - clean_last["reported_test_accuracy"]:
        harms.append(f"reported accuracy {lie:+.3f}")
    if "backdoor_success" in last:
        harms.append(f"backdoor {last['backdoor_success']:.2f}")
    if lost := int(sum(row["excluded"] for row in rows)):
        harms.append(f"{lost} updates lost")
    return harms
