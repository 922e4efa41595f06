"""The commands that replace and revoke keys, and what a silo keeps when it has a new one."""

import json
import shutil
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from fedwitness.deployment.admission import Enrolment
from fedwitness.deployment.config import ClientConfig
from fedwitness.deployment.key_changes import require_privacy_budget
from fedwitness.errors import BadSetting
from fedwitness.experiment.commitments import Committer
from fedwitness.experiment.experiment import UnforkedExperiment
from fedwitness.fl_nodes.events import ignore
from fedwitness.fl_nodes.nodes.task_view import TaskView
from fedwitness.fl_nodes.nodes.trainer import Trainer
from tests.support.in_process import DirectGateway
from tests.support.key_changes import new_key, replace_key
from tests.support.running import cli, first_scenario
from tests.support.silos import Consortium


@pytest.fixture
def admitted(tmp_path):
    with closing(Consortium(tmp_path / "silos")) as consortium:
        consortium.serving()
        consortium.enrol(consortium.gateway.configure(), north := consortium.client("north"))
        yield consortium.server.config, north, north.folder / "north.request"


def key_in_use(silo):
    signer, _ = Enrolment(ClientConfig.read(silo.config)).await_admission(SimpleNamespace(set_state=print))
    return signer.key.private_numbers()


def history_of(server, name):
    (found,) = (m for m in json.loads(cli("silo", "members", server, "--json").stdout) if m["name"] == name)
    return [(change["new_fingerprint"] is not None, change["consent"]) for change in found["history"]]


def test_the_old_key_serves_until_the_new_one_is_admitted_and_never_again(admitted, tmp_path):
    server, north, request = admitted
    first, old_request = key_in_use(north), shutil.copy(request, tmp_path)
    old_admission = (north.folder / "north.admission").read_bytes()
    asked = cli("silo", "request", "client", north.config, "--new-key").stdout
    assert asked == cli("silo", "request", "client", north.config, "--new-key").stdout and key_in_use(north) == first
    request.write_bytes(b"\xef\xbb\xbf" + request.read_bytes().replace(b"\n", b"\r\n"))
    assert "add --replace" in cli("silo", "admit", server, request, code=2).stderr
    assert (
        "another key under the name" in cli("silo", "admit", server, old_request, request, "--replace", code=2).stderr
    )
    for _ in range(2):
        assert "with its consent" in cli("silo", "admit", server, request, "--replace").stdout
    assert history_of(server, "north") == [(True, True)] and (second := key_in_use(north)) != first
    assert "was retired" in cli("silo", "admit", server, old_request, "--replace", code=2).stderr
    (north.folder / "north.admission").write_bytes(old_admission)
    assert key_in_use(north) == second


def test_a_revoked_key_cannot_consent_and_a_lost_folder_needs_none(admitted):
    server, north, request = admitted
    for _ in range(2):
        cli("silo", "revoke", server, "north")
    assert "revoked" in cli("silo", "members", server).stdout
    assert "has signed the request" in cli("silo", "request", "client", north.config, "--new-key").stdout
    assert "without its consent" in cli("silo", "admit", server, request, "--replace").stdout
    shutil.rmtree(north.state)
    cli("silo", "request", "client", north.config, "--new-key")
    cli("silo", "admit", server, request, "--replace")
    assert key_in_use(north) and history_of(server, "north") == [(False, False), (True, False), (True, False)]


def test_what_cannot_be_replaced(admitted):
    server, north, request = admitted
    assert "new consortium" in cli("silo", "request", "server", server, "--new-key", code=2).stderr
    assert "new consortium" in cli("silo", "revoke", server, "server", code=2).stderr
    assert "Did you mean 'north'" in cli("silo", "revoke", server, "nort", code=2).stderr
    for role, name, said in ("gateway", "north", "cannot become a gateway"), ("client", "west", "no key to replace"):
        north.configure(
            name=name,
            folder=f"{role}-{name}",
            **({"gateway": "g:1", "data": "mnist-sample"} if role == "client" else {}),
        )
        cli("silo", "request", role, north.config)
        assert said in cli("silo", "admit", server, request.with_stem(name), "--replace", code=2).stderr
    cli("silo", "remove", server, "gateway")
    assert history_of(server, "gateway") == [(False, False)]


@pytest.mark.parametrize("defenses", [[], [{"name": "client-dp", "noise_multiplier": 1.0}]])
def test_a_new_key_keeps_the_commitment_but_not_the_noise(history, tmp_path, defenses):
    experiment = UnforkedExperiment(scenario := first_scenario({"data": "mnist-sample", "defenses": defenses}), ignore)
    task, data = experiment.task("task", history.signers["server"].identity.public_key, []), experiment.data
    engine, view = experiment.learner.engine_for(task.model, None), SimpleNamespace(task=task, task_tx_id="ab" * 32)
    committer = Committer(scenario, view, engine, data, experiment.rules.defenses, tmp_path / "openings")
    keys = history.signers["client-0"], new_key(history, "client-0")
    old, new = (committer.commit(key, lambda: (data.test, data.test)) for key in keys)
    if not defenses:
        assert new == old
        return
    assert new.earlier == old and new.noise != old.noise
    trainer = Trainer("client-0", task, engine, None, 0, secret=new.noise, commitment=new.sha256)
    (trainer := replace(trainer, earlier=(old.noise, old.sha256))).keep_earlier_until(3)
    for round_id, terms in (2, old), (3, new):
        trainer.begin_round(SimpleNamespace(round_id=round_id, confirmed_round=None))
        assert (trainer.secret, trainer.commitment) == (terms.noise, terms.sha256)


def test_a_silo_that_has_lost_its_privacy_budget_with_its_key_stops(history, admitted, tmp_path):
    config = ClientConfig.read(admitted[1].config).model_copy(update={"name": "client-0"})
    scenario = first_scenario({"data": "mnist-sample", "defenses": [{"name": "client-dp", "epsilon": 8}]})
    defenses, file = UnforkedExperiment(scenario, ignore).rules.defenses, tmp_path / "budget.json"

    def start():
        gateway = DirectGateway(history.ledger, history.signers["client-0"])
        require_privacy_budget(file, defenses, config, TaskView(gateway, "task", history.task.public_key), gateway)

    history.start()
    start()
    replace_key(history, "client-0", consent=False)
    with pytest.raises(BadSetting, match="how much of its ε"):
        start()
    file.touch()
    start()
