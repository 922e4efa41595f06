"""Under `serve`, secure aggregation is on unless the server and each client turn it off."""

import json
from contextlib import closing
from types import SimpleNamespace

import pytest

from fedwitness.chaincode import records
from fedwitness.chaincode.roster import Roster
from fedwitness.deployment.config import CONFIGS
from fedwitness.deployment.floor import require_floor
from fedwitness.deployment.membership import first_members, has_room, stranded_clients
from fedwitness.errors import BadSetting
from fedwitness.fl_nodes.nodes.task_view import ForgedRecord, TaskView
from fedwitness.ledger_gateway.embedded.ledger import EmbeddedLedger, create_ledger
from fedwitness.network.consortium import open_consortium
from tests.support.in_process import DirectGateway
from tests.support.running import write
from tests.support.silos import Consortium

SHARE = {"name": "mnist-sample", "samples_per_client": 60}


def terms(**keys):
    return {"min_clients": 2, "groups": 1, "clip": 8.0, "max_norm": None, "max_attempts": 3} | keys


@pytest.fixture
def config(tmp_path):
    def read(role, **keys):
        given = {"name": role, "address": "127.0.0.1:1", "gateway": "127.0.0.1:2", "data": "mnist-sample"} | keys
        return CONFIGS[role].read(write(tmp_path / "config.yaml", json.dumps(given)))

    return read


@pytest.mark.parametrize(
    ("role", "keys", "said"),
    [
        ("server", {"clients": {"count": 1}}, "at least 2 clients.*`secure_aggregation: false`.*on each client"),
        ("server", {"algorithm": "scaffold"}, "algorithm: scaffold .*`secure_aggregation: false`"),
        ("server", {"clients": {"count": 6}, "server": {"aggregator": "median"}}, "median needs.*groups: N"),
        ("server", {"defenses": ["server-dp"]}, "defenses.0: server-dp .*`secure_aggregation: false`"),
        ("server", {"secure_aggregation": None}, "write true, false"),
        ("client", {"secure_aggregation": None}, "write true, false"),
        ("client", {"secure_aggregation": {"groups": 1}}, "secure_aggregation.groups: only the server"),
        ("client", {"secure_aggregation": {"min_clients": 1}}, "secure_aggregation.min_clients: .* 2"),
    ],
)
def test_a_config_is_refused_with_its_fix(config, role, keys, said):
    with pytest.raises(BadSetting, match=said):
        config(role, **keys).scenario()
    config(role, **keys | {"secure_aggregation": False}).scenario()


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"peers": None}, "list the other silos' fingerprints"),
        ({"peers": ["north"]}, "give a fingerprint"),
        ({"peers": "-".join(["ABCD"] * 8), "secure_aggregation": {"min_clients": 3}}, "at least 2 other silos"),
        ({"peers": "-".join(["abcd"] * 8), "secure_aggregation": False}, "turned that off"),
    ],
)
def test_peers_that_could_protect_nothing_are_refused(config, keys, said):
    with pytest.raises(BadSetting, match=said):
        config("client", **keys).scenario()


@pytest.fixture
def task_on_ledger(tmp_path, history):
    """Creates a task for the client `client`, and returns that client's connection."""
    consortium = open_consortium(tmp_path / "own-keys", ["client"])
    create_ledger(tmp_path / "own-ledger", consortium.gateway, consortium.roots)
    server, client = consortium.server, consortium.clients["client"]
    with closing(EmbeddedLedger(tmp_path / "own-ledger", tmp_path / "own-addresses", consortium.gateway)) as ledger:

        def create(task_id="task", **fields):
            members, key = [{"node_id": "client", "public_key": client.identity.public_key}], server.identity.public_key
            task = history.task_fields(task_id=task_id, public_key=key, members=members, **fields)
            DirectGateway(ledger, server).submit("taskCreate", task)
            TaskView(DirectGateway(ledger, server), task_id, key).join(DirectGateway(ledger, server), 0, "server")
            return DirectGateway(ledger, client), SimpleNamespace(task_id=task_id, server_key=key)

        yield create


def accept(config, gateway, admission):
    view = TaskView(gateway, admission.task_id, admission.server_key)
    require_floor(config, view, gateway)
    return view


def test_a_client_holds_its_floor_against_the_signed_task(config, task_on_ledger):
    plain, secure = task_on_ledger("plain"), task_on_ledger("secure", secure=terms(min_clients=3), min_clients=3)
    for task in plain, secure:
        accept(config("client", secure_aggregation=False), *task)
    accept(config("client"), *secure)
    accept(config("client", secure_aggregation={"min_clients": 3}), *secure)
    with pytest.raises(BadSetting, match="sums of fewer than 4"):
        accept(config("client", secure_aggregation={"min_clients": 4}), *secure)
    with pytest.raises(BadSetting, match="the task has none"):
        accept(config("client"), *plain)


def test_only_its_own_join_of_that_very_task_lets_a_plain_task_go_on(config, task_on_ledger):
    (gateway, joined), (_, other) = task_on_ledger("joined"), task_on_ledger("other")
    accept(config("client", secure_aggregation=False), gateway, joined).join(gateway, 1, "client")
    accept(config("client"), gateway, joined)
    with pytest.raises(BadSetting, match="the task has none"):
        accept(config("client", secure_aggregation=True), gateway, joined)

    honest = gateway.call
    for lie, error in ({"node_id": "server"}, BadSetting), ({"task_id": "joined"}, ForgedRecord):
        gateway.call = lambda method, lie=lie, **keys: honest(method, **keys | (lie if method == "nodeGet" else {}))
        with pytest.raises(error):
            accept(config("client"), gateway, other)


def test_members_fit_their_groups_sums(history):
    members = [{"node_id": f"c{n}", "public_key": f"02{n:064x}"} for n in range(2050)]
    task = records.Task.model_validate(history.task_fields(members=members, secure=terms(groups=2)))
    task = task.model_copy(update={"cohort_rule": task.cohort_rule.model_copy(update={"size": records.MAX_MEMBERS})})
    roster = Roster(task := task.model_copy(update={"members": first_members(task)}))
    assert len(roster.clients) == 2048 and not has_room(task, roster)
    for n in range(3, 2048, 2):
        del roster.clients[f"c{n}"]
    assert stranded_clients(task, roster) == ["c1"] and not has_room(task, roster)
    del roster.clients["c0"]
    assert has_room(task, roster)


def test_a_plain_server_gets_nothing_from_a_default_client_and_does_not_wait_for_it(tmp_path):
    with closing(Consortium(tmp_path, data=SHARE)) as consortium:
        consortium.gateway.configure()
        server = consortium.serving(rounds=1, clients={"count": 1}, secure_aggregation=False, data="mnist-sample")
        private, willing = consortium.client("private"), consortium.client("willing", secure_aggregation=False)
        consortium.enrol(willing)
        consortium.start_with(private)
        private.ends(2)
        willing.start().ends()
        server.ends()
    assert private.log.count("Error: ") == 1 and "set `secure_aggregation: false` here" in private.log
    assert server.log.count("private cannot take part: it requires secure aggregation") == 1
    assert "private" not in consortium.gateway.log and not list(private.state.glob("nodes/**/*.safetensors"))
    assert [(row["included"], row["excluded"]) for row in consortium.rounds()] == [("1", "0")]


def test_a_silo_whose_config_does_not_fit_can_return_and_no_round_is_lost(tmp_path):
    def noise(multiplier):
        return [{"name": "client-dp", "noise_multiplier": multiplier}]

    with closing(Consortium(tmp_path, data=SHARE, defenses=noise(0.01))) as consortium:
        consortium.gateway.configure()
        server = consortium.serving(rounds=2, clients={"count": 2}, data="mnist-sample")
        right, wrong = consortium.client("right"), consortium.client("wrong", defenses=noise(0.02))
        consortium.start_with(right, wrong)
        wrong.ends(2)
        assert "with noise_multiplier: 0.01, and this config has noise_multiplier: 0.02" in wrong.log
        server.says("wrong cannot take part: its config does not fit")
        wrong.configure(gateway=consortium.gateway.address, data=SHARE, defenses=noise(0.01)).start().ends()
        server.ends()
    assert [row["included"] for row in consortium.rounds()] == ["2", "2"]
