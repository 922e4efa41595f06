"""The demo `consortium`: hospitals train privately, the server cheats, they catch it, and an outsider confirms it.

Each line about the run is checked first, against the ledger, a log, an exit code or the audit.
"""

import json
import shlex
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from fedwitness.fl_nodes.history import Round
from fedwitness.fl_nodes.silo_scores import figure_of
from fedwitness.network.consortium import SERVER

from ..auditing.findings import Finding
from ..auditing.silo_audit import SiloAudit
from ..deployment.ledger_follower import AuditStop
from ..deployment.server_attacks import act_line
from ..runs.evidence_manifest import Manifest
from ..runs.folder import PathLike, RunFolder
from ..runs.new_folder import require_new_folder
from ..runs.timeline import Reader, Timeline
from ..scenarios.loading import Origin
from ..simulation.folders import default_folders
from .commands import Commands, commands_in
from .hospitals import ATTACK, ATTACK_FILE, CHEATING_ROUND, HOSPITALS, ROUNDS, write_folder
from .narrator import Narrator

_GATEWAY = "gateway"
_NAMES = [hospital.name for hospital in HOSPITALS]
_ROLES = [_GATEWAY, SERVER, *_NAMES]
_EVIDENCE = "outsider/evidence"
_PROOF = "wrong-aggregate"


def run_consortium_demo(out: PathLike | None, narrator: Narrator) -> Path:
    """Run the demo in a new folder, and return that. Raises `DemoFailed` if it does not go as scripted."""
    unused = (path for path in default_folders(Origin("consortium", ())) if not path.exists())
    require_new_folder(folder := next(unused) if out is None else Path(out).expanduser())
    folder.mkdir(parents=True, exist_ok=True)
    write_folder(folder)
    with commands_in(folder) as commands:
        story = _Story(folder, commands, narrator)
        story.enrol()
        with closing(Reader(story.home(_GATEWAY))) as ledger:
            story.train(ledger)
            story.cheat(ledger)
            proof = story.catch(ledger)
        story.confirm(proof)
    story.end()
    return folder


class _Story:
    """The acts, in order."""

    def __init__(self, folder: Path, commands: Commands, narrator: Narrator) -> None:
        self._folder, self._commands = folder, commands
        self._act, self._say, self._show = narrator.act, narrator.say, narrator.show
        self._require = commands.require

    def home(self, role: str) -> RunFolder:
        return RunFolder(self._folder / "state" / role)

    def enrol(self) -> None:
        commands = self._commands
        self._act("Three hospitals form a consortium")
        self._say(
            "They want one model that spots an illness, and none may share its patients. The hospitals are fictional, "
            "and the patients and the illness are made up. The programs, keys and connections are real."
        )
        for hospital in HOSPITALS:
            self._show(f"{hospital.title:<20} {hospital.patients} made-up patients in {hospital.table}")
        pids = {_GATEWAY: commands.start(_GATEWAY, "serve", "gateway", "gateway.yaml")}
        pids |= {name: commands.start(name, "serve", "client", f"{name}.yaml") for name in _NAMES}
        requests = [f"mailbox/{name}.request" for name in pids]
        commands.wait_for("the requests to join", lambda: all((self._folder / r).exists() for r in requests), pids)
        commands.run("admit", "silo", "admit", "server.yaml", *requests)
        self._say(
            "Each hospital now runs as a program of its own, as does the gateway, which keeps the ledger: a list of "
            "signed records that can only grow. Each has made its own key, and the consortium's owner has admitted it."
        )
        for name, pid in pids.items():
            self._show(f"{name:<20} process {pid}")
        commands.wait_for("the ledger", self.home(_GATEWAY).checkpoint.exists, pids)
        self._say(f"To watch it all as {HOSPITALS[0].title} sees it, run this in another terminal:")
        self._show(f"fedwitness explore {self._path('state', HOSPITALS[0].name)}")

    def train(self, ledger: Reader) -> None:
        self._act("They train privately")
        pid = self._commands.start(SERVER, "serve", "server", "server.yaml", "--attacks", ATTACK_FILE)
        self._say(f"The coordinating server starts, as process {pid}.")
        task = self._await(ledger, "the task", lambda timeline: bool(timeline.tasks)).task
        self._require(task.survey and sorted(task.survey.silos) == sorted(_NAMES), "the hospitals held no survey.")
        self._require(task.secure and task.secure.min_clients == len(_NAMES), "a smaller sum could be unmasked.")
        self._say(
            "It has no patients, so the hospitals have agreed on the columns and their scales through the ledger. In "
            "each round, a hospital improves the model on its own patients, and hides its change under random masks "
            "that cancel only in the sum of all three. They then test the new model on patients that they held back."
        )
        for number in range(1, CHEATING_ROUND):
            one = self._closed_round(ledger, number)
            self._require(
                sorted(_masked_by(one)) == sorted(one.included) == sorted(_NAMES), f"round {number} lacks one."
            )
            self._require(not one.models, f"a hospital published its own model in round {number}.")
            self._show(f"round {number}: {len(one.included)} masked updates; {self._score(one)}")

    def cheat(self, ledger: Reader) -> None:
        self._act("The server cheats")
        one = self._closed_round(ledger, CHEATING_ROUND)
        has_acted = act_line(CHEATING_ROUND, ATTACK) in self._commands.log(SERVER)
        self._require(has_acted, f"the server's log does not say that it cheated in round {CHEATING_ROUND}.")
        assert one.closing_record
        self._say(
            f"The demo started the server with the attack {ATTACK}, and the hospitals were not told. In round "
            f"{CHEATING_ROUND} of {ROUNDS}, it throws their sum away, and signs a random model as their average."
        )
        self._show(
            f"block {one.closing_record.block}: {SERVER} signs the model {one.closing_record.record.sha256[:12]}"
        )
        self._show(f"round {CHEATING_ROUND}: {self._score(one)}")
        self._say("A score is no proof: an honest round can go badly, and a subtle cheat need not lower it.")

    def catch(self, ledger: Reader) -> Finding:
        """Return the proof that the hospitals found."""
        self._act("The hospitals catch it")
        for name in _NAMES:
            self._commands.await_exit(name, AuditStop.exit_code, needs=[_GATEWAY, SERVER])
        self._commands.stop(SERVER)
        self._commands.stop(_GATEWAY)
        timeline = ledger.read_on()
        closing_record = timeline.round(CHEATING_ROUND).closing_record
        assert closing_record
        self._say("Each hospital works out every round's average for itself, from the public sum, before it goes on.")
        for hospital in HOSPITALS:
            audit = SiloAudit.all_in(self.home(hospital.name)).get(hospital.name)
            self._require(audit and audit.stopped, f"{hospital.name} did not stop because of its audit.")
            assert audit
            proof = self._the_proof(audit.findings, hospital.name, closing_record.block)
            self._show(
                f"{hospital.title:<20} stops: proof against {SERVER}, round {proof.round_id}, block {proof.block}"
            )
        self._require(not any(one.keys for one in timeline.rounds[CHEATING_ROUND:]), "a hospital went on training.")
        self._say(
            "The server's own signature is on a model that the sum does not give. No hospital sends an update "
            f"that builds on it, and none had any complaint about the {CHEATING_ROUND - 1} honest rounds."
        )
        return proof

    def confirm(self, proof: Finding) -> None:
        self._act("An outsider confirms it")
        witness, commands = HOSPITALS[0], self._commands
        commands.run("evidence", "evidence", f"state/{witness.name}", "--out", _EVIDENCE)
        contents = [path.read_bytes() for path in (self._folder / _EVIDENCE).rglob("*") if path.is_file()]
        manifest = Manifest.of(RunFolder(self._folder / _EVIDENCE))
        self._require(manifest and not manifest.with_local_models, "the evidence may hold a hospital's own model.")
        secrets = [b"PRIVATE KEY", *(row for one in HOSPITALS for row in self._rows(one.table))]
        self._require(not any(secret in file for file in contents for secret in secrets), "the evidence has a secret.")
        self._say(
            f"{witness.title} hands over its copy of the ledger, the shared models and the sums: {len(contents)} "
            "files, with no private key, no patient and no hospital's own update. An outsider audits only those."
        )
        self._show(f"fedwitness audit {self._path(_EVIDENCE)}")
        commands.run("audit", "audit", _EVIDENCE, "--json", code=1)
        report = {}
        with suppress(ValueError):
            report = json.loads(commands.log("audit"))
        self._require(report.get("verdict") == "invalid", "the outsider's verdict is not `invalid`.")
        found = self._the_proof([Finding(**one) for one in report["findings"]], "the outsider", proof.block)
        self._show(f"Verdict: invalid. Proof against {found.node_id} ({found.code}), block {found.block}.")
        self._say(f"Round {CHEATING_ROUND}'s result would have opened the next. In the audit's words: {found.message}")
        self._say(
            "The outsider reaches the same proof without taking a hospital's word for it, and blames no hospital."
        )

    def end(self) -> None:
        self._say("Every process has ended. To see the evidence in a browser:")
        self._show(f"fedwitness explore {self._path(_EVIDENCE)}")
        self._say("The configs are yours to reuse. This says how to run them with an honest server:")
        self._show(self._path("README.txt"))

    def _await(self, ledger: Reader, what: str, has_happened: Callable[[Timeline], bool]) -> Timeline:
        self._commands.wait_for(what, lambda: has_happened(ledger.read_on()), _ROLES)
        return ledger.timeline

    def _closed_round(self, ledger: Reader, number: int) -> Round:
        return self._await(ledger, f"round {number}", lambda timeline: timeline.closed >= number).round(number)

    def _score(self, one: Round) -> str:
        score = one.closing_record.record.silo_score if one.closing_record else None
        accuracy = figure_of(score, "accuracy")
        self._require(accuracy is not None, f"the hospitals did not score round {one.number}.")
        assert score
        return f"the model is right for {accuracy:.0%} of {score.rows} patients"

    def _the_proof(self, findings: list[Finding], finder: str, block: int | None) -> Finding:
        """Return the proof of the false model. No finding may be about another node or round."""
        for finding in findings:
            is_due = (finding.node_id, finding.round_id) == (SERVER, CHEATING_ROUND)
            self._require(is_due, f"{finder} also found {finding.code}: {finding.message}")
        proofs = [one for one in findings if (one.kind, one.code, one.block) == ("proof", _PROOF, block)]
        self._require(proofs, f"{finder} has no proof {_PROOF} in block {block}.")
        return proofs[0]

    def _rows(self, table: str) -> list[bytes]:
        return (self._folder / table).read_bytes().splitlines()[1:]

    def _path(self, *parts: str) -> str:
        return shlex.quote(str(self._folder.joinpath(*parts)))


def _masked_by(one: Round) -> set[str]:
    """Return the clients that published a masked update in the round."""
    replies = (reply.record for steps in one.steps.values() for step in steps for reply in step.replies.values())
    return {reply.node_id for reply in replies if reply.phase == "masked"}
