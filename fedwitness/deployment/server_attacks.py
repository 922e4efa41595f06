"""Makes a deployed server cheat, for a demo or a drill. No config can ask for it, only `serve server --attacks`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import Field

from fedwitness.attacks.base import Attack
from fedwitness.attacks.campaign import Campaign
from fedwitness.attacks.secure_checks import why_unfit
from fedwitness.chaincode import records
from fedwitness.fl_nodes.events import Emit

from ..errors import BadSetting, at, suggestion
from ..plugins.experiments import ATTACK
from ..runs.folder import PathLike
from ..scenarios.schema import AttackEntry
from ..settings.groups import Group
from ..settings.yaml_text import read_yaml_file
from .config import blaming

#: Those that need nothing but the server. `inconsistent-models` also needs the ledger's operator.
ON_THE_SERVER = (
    "censor",
    "equivocate",
    "false-sum",
    "isolate-client",
    "replace-global",
    "rig-cohort",
    "skew-weights",
)


class _AttackFile(Group):
    attacks: list[AttackEntry] = Field(min_length=1, max_length=1000)


@dataclass(frozen=True)
class _LoggedCampaign(Campaign):
    """Writes each act to the server's log, since a deployed server keeps no truth.json of its attacks."""

    log: Callable[[str], None] = field(kw_only=True)

    def report_act(self, emit: Emit, round_id: int, node_id: str, action: str, detail: str | None = None) -> None:
        self.log(f"{act_line(round_id, self.name)}: {action} of {node_id}" + (f" ({detail})" if detail else ""))


def act_line(round_id: int, attack: str) -> str:
    """Return how the log's line starts when an attack has changed something."""
    return f"round {round_id}: CHEATS by the attack {attack}"


class ServerAttacks:
    """The attacks in a file. Creating one raises `InputError` unless a server can run them alone."""

    def __init__(self, file: PathLike) -> None:
        self._file = file
        with blaming(file):
            self._entries = _AttackFile.check(read_yaml_file(Path(file).expanduser()) or {}).attacks
            for n, entry in enumerate(self._entries):
                with at(f"attacks.{n}"):
                    _check_entry(entry)

    @property
    def warning(self) -> str:
        """What the server's log and summary say of them."""
        names = ", ".join(dict.fromkeys(entry.name for entry in self._entries))
        return f"This server was started with --attacks, and cheats on purpose: {names}."

    def campaigns(self, task: records.Task, seed: int, log: Callable[[str], None]) -> list[Campaign]:
        """Aim the attacks at the task's first members."""
        members, campaigns = [member.node_id for member in task.members], list[Campaign]()
        for n, entry in enumerate(self._entries):
            assert isinstance(entry.clients, list)
            attack: Attack = ATTACK.build(entry, Attack)
            victims = members if entry.clients == ["all"] else entry.clients
            with blaming(self._file), at(f"attacks.{n}"):
                if why := why_unfit(attack, is_secure=task.secure is not None):
                    raise BadSetting("name", f"{entry.name} {why}")
                if strangers := set(victims).difference(members):
                    problem = f"the task has no {min(strangers)!r:.80}. {suggestion(min(strangers), members[:50])}"
                    raise BadSetting("clients", problem)
                if entry.from_round > task.rounds:
                    raise BadSetting("from_round", f"the task has only {task.rounds} rounds")
            rounds = entry.from_round, entry.to_round or task.rounds
            campaigns.append(
                _LoggedCampaign(n, entry.name, attack, tuple(victims), *rounds, "upload", seed, {}, log=log)
            )
        return campaigns


def _check_entry(entry: AttackEntry) -> None:
    if entry.name not in ON_THE_SERVER:
        problem = f"{entry.name!r:.80} is no built-in attack that a server can run alone"
        raise BadSetting("name", f"{problem}. {suggestion(entry.name, ON_THE_SERVER)}")
    ATTACK.build(entry, Attack)
    if keys := entry.model_fields_set & {"direction", "before_commitment"}:
        raise BadSetting(min(keys), "an attack by the server has no such setting. Remove this key.")
    if not isinstance(entry.clients, list):
        raise BadSetting("clients", "name them")
    if entry.to_round is not None and entry.to_round < entry.from_round:
        raise BadSetting("to_round", f"{entry.to_round} comes before from_round, which is {entry.from_round}")
