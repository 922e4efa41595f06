"""One role to a process, as a consortium would deploy them."""

import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import fedwitness
from fedwitness.deployment.admission import Enrolment
from fedwitness.deployment.config import ClientConfig
from fedwitness.errors import BadSetting
from fedwitness.experiment.encoding import as_the_task_reads_it
from fedwitness.fl_nodes.data.encoding import encoding_of
from fedwitness.fl_nodes.data.samples import DataError
from fedwitness.fl_nodes.data.sets.table import Csv
from fedwitness.fl_nodes.exchange.store import file_digest
from fedwitness.network.fabric.folder import NetworkFolder
from fedwitness.network.fabric.processes import stop_all, temporary_process_group
from tests.support.data import load, unscaled
from tests.support.fabric import programs_or_skip
from tests.support.packets import needs_privilege
from tests.support.running import ROOT, cli, read_json, wait_until, write
from tests.support.silos import Consortium, Switch

SHARE = {"name": "mnist-sample", "samples_per_client": 200}
BRING_UP = """
import pathlib, sys
from fedwitness.network.fabric.administration import bring_up
from fedwitness.network.fabric.folder import NetworkFolder
bring_up(NetworkFolder(pathlib.Path(sys.argv[1])), int(sys.argv[2]))
"""


@pytest.fixture
def on_loopback(tmp_path):
    with closing(Consortium(tmp_path)) as consortium:
        yield consortium


@pytest.fixture
def plain(on_loopback):
    on_loopback.node_keys["secure_aggregation"] = False
    return on_loopback


@pytest.fixture
def in_namespaces(tmp_path):
    with closing(Switch()) as switch, closing(Consortium(tmp_path, switch)) as consortium:
        yield consortium


def two_clients(consortium, **keys):
    return [consortium.client(f"client-{n}", data=SHARE, share={"number": n, "of": 2}, **keys) for n in range(2)]


def final_models(server, *clients):
    own = (file_digest(client.state / "final.safetensors") for client in clients)
    return {read_json(server.state / "summary.json")["final_model"], *own}


@needs_privilege
def test_silos_that_start_in_any_order_and_are_killed_reach_the_model_of_one_run(in_namespaces, run):
    consortium, task = in_namespaces, {"rounds": 24, "server": {"optimizer": "momentum"}}
    gateway, server = consortium.gateway.configure(), consortium.serving(**task)
    clients = [client.start() for client in two_clients(consortium)]
    clients[0].says("awaiting admission")
    assert clients[0].health()["state"] == "awaiting admission"
    consortium.admit(*clients)
    clients[0].says("It keeps trying")
    assert "Connection refused" in clients[0].health(code=1)["trouble"]
    consortium.admit(gateway.start())
    server.start()
    for round_id, victim in (2, clients[1]), (6, server), (10, gateway):
        wait_until(lambda round_id=round_id: len(consortium.rounds()) >= round_id, 180)
        victim.kill()
        assert len(consortium.rounds()) < 24
        victim.start()
    for silo in *clients, server:
        silo.ends()
    simulated = run(**task, clients={"count": 2}, secure_aggregation=True, report=False)
    assert final_models(server, *clients) == {simulated.final_model}
    assert [row["round"] for row in consortium.rounds()] == [str(n + 1) for n in range(24)]
    assert server.health(code=1) is None and gateway.health()["round"] == 24
    report = consortium.audit()
    assert (report.verdict, report.findings, report.checked["rounds"]) == ("valid", [], 24)

    travelled = [path for path in consortium.folder.rglob("*") if path.is_file() and "private" not in path.parts]
    assert not [path for path in travelled if b"PRIVATE KEY" in path.read_bytes()]
    assert {(silo.state / "private").stat().st_mode & 0o777 for silo in consortium.silos} == {0o700}


@needs_privilege
def test_on_fabric(in_namespaces, run, tmp_path):
    consortium = in_namespaces
    gateway, network = consortium.gateway, NetworkFolder.create(tmp_path / "fabric", programs_or_skip(), 3, 1)
    with ExitStack() as stack:
        group = stack.enter_context(temporary_process_group())
        stack.callback(stop_all, network.nodes, graceful=False)
        # In a process of its own, since gRPC connects from threads that stay in the namespace where they began.
        gateway.there(partial(subprocess.run, [sys.executable, "-c", BRING_UP, network.path, str(group)], check=True))
        gateway.configure(ledger={"name": "fabric", "network": str(tmp_path / "fabric/org1/connection.yaml")})
        clients, server = two_clients(consortium), consortium.serving(rounds=4).start()
        consortium.admit(*(silo.start() for silo in (gateway, *clients)))
        wait_until(consortium.rounds, 180)
        gateway.kill()
        gateway.start()
        for silo in *clients, server:
            silo.ends()
        simulated = run(rounds=4, clients={"count": 2}, secure_aggregation=True, report=False)
        assert final_models(server, *clients) == {simulated.final_model}
        assert fedwitness.audit(consortium.run_folder()).verdict == "valid"


def test_rules_that_remember_merge_and_draw_give_the_model_of_one_run(plain, run):
    rules = {"defenses": ["fldetector", "arc", "bucketing"], "server": {"aggregator": "lasa"}}
    task = {"rounds": 3, "clients": {"count": 5}, **rules}
    clients = [plain.client(f"client-{n}", data=SHARE, share={"number": n, "of": 5}) for n in range(5)]
    server = plain.serving(**task)
    plain.gateway.configure()
    plain.start_with(*clients)
    for silo in server, *clients:
        silo.ends()
    assert final_models(server, *clients) == {run(**task, report=False).final_model}
    assert plain.audit(with_local_models=True).verdict == "valid"


def test_clients_come_and_go_and_an_interceptor_drops_one(on_loopback):
    consortium = on_loopback
    relay = consortium.add("interceptor", "interceptor")
    first, second = two_clients(consortium, interceptor=relay.address)
    late = consortium.client("late", data=SHARE, interceptor=relay.address)
    server = consortium.serving(rounds=2000, keep_models=2, server={"round_timeout": 20}, interceptor=relay.address)
    nodes = {silo.name: silo.address for silo in (server, first, second, late)}
    relay.configure(nodes=nodes).start()
    consortium.gateway.configure()
    consortium.start_with(first, second)
    wait_until(consortium.rounds, 180)

    consortium.enrol(late)
    before = len(consortium.rounds())
    wait_until(lambda: len(consortium.rounds()) > before + 2)  # Nobody waits for a silo that is not up yet.
    late.start()
    wait_until(lambda: consortium.rounds()[-1]["included"] == "3", 180)
    cli("silo", "remove", server.config, second.name)
    second.ends()
    assert "removed" in second.log
    assert {row["excluded"] for row in consortium.rounds()} == {"0"}

    relay.kill()
    relay.configure(nodes=nodes, attacks=[{"name": "tamper", "clients": ["late"]}]).start()
    server.says("leaves out late as damaged")
    assert "tamper: modify on the link of late" in relay.log
    server.process.send_signal(signal.SIGTERM)
    server.ends()
    report = fedwitness.audit(consortium.run_folder())
    assert [note.message for note in report.notes if note.code == "members-changed"] == [
        "server admitted late.",
        "server removed client-1.",
    ]
    assert {f.kind for f in report.findings} <= {"suspicion"} and report.unchecked[-1].code == "pruned"
    fedwitness.report(server.state, export=consortium.folder / "plots")
    assert "late" in (consortium.folder / "plots" / "grid.csv").read_text()
    assert len(list(first.state.glob("nodes/client-0/models/*"))) <= 4
    assert "would change its rounds" in cli("serve", "server", consortium.serving(rounds=7).config, code=2).stderr


def test_a_client_runs_only_its_own_code_and_draws_its_own_noise_and_a_late_one_is_told_so(plain, tmp_path):
    consortium, private = plain, [{"name": "client-dp", "noise_multiplier": 0.01}]
    code = f"""
        import os, pathlib
        pathlib.Path({str(tmp_path)!r}, f"ran-in-{{os.getpid()}}").touch()

        def build():
            from torch import nn
            return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
    """
    write(tmp_path / "server" / "model.py", code)
    server = consortium.serving(rounds=1, model="model.py:build", clients={"count": 1}, defenses=private)
    client, late = consortium.client("client-0", data=SHARE), consortium.client("late", data=SHARE)
    consortium.gateway.configure()
    consortium.enrol(late)
    consortium.start_with(client)
    client.ends(2)
    assert "the task declares client-dp" in client.log
    keys = {"gateway": consortium.gateway.address, "data": SHARE, "defenses": private, "secure_aggregation": False}
    client.configure(**keys).start().ends(2)
    assert "mlp does not have the tensors of the task's model" in client.log
    assert [path.name for path in tmp_path.glob("ran-in-*")] == [f"ran-in-{server.process.pid}"]

    model = f"{shutil.copy(server.folder / 'model.py', client.folder)}:build"
    client.configure(**keys, model=model).start().ends()
    server.ends()
    seeded = {"rounds": 1, "model": model, "clients": {"count": 1}, "defenses": private, "data": SHARE}
    experiment = fedwitness.run(seeded | {"report": False}, tmp_path / "experiment")
    assert final_models(server, client).isdisjoint([experiment.final_model])
    assert float(consortium.rounds()[0]["accuracy"]) == pytest.approx(experiment.accuracy, abs=0.1)

    next(server.state.rglob(f"served/{client.name}")).unlink()  # So the server still waits for it.
    server.start()
    late.start().ends()
    assert "the task ended before this client called" in late.log
    assert not (late.state / "final.safetensors").exists()


def test_what_the_owner_and_a_silo_refuse(on_loopback, tmp_path):
    consortium = on_loopback
    server, one = consortium.serving(), consortium.client("one", owner="-".join(["abcd"] * 8))
    twin = write(tmp_path / "twin" / "c.yaml", one.config.read_text())
    for config in one.config, twin:
        cli("silo", "request", "client", config)
    request = one.folder / "one.request"
    request.write_bytes(b"\xef\xbb\xbf" + request.read_bytes().replace(b"\n", b"\r\n"))
    cli("silo", "admit", server.config, request, request)
    taken = consortium.client("two", folder=".")
    assert "holds something else" in cli("silo", "request", "client", taken.config, code=2).stderr
    assert "is taken" in cli("silo", "admit", server.config, twin.with_name("one.request"), code=2).stderr
    assert "is not a request" in cli("silo", "admit", server.config, one.config, code=2).stderr
    assert "Did you mean 'one'" in cli("silo", "remove", server.config, "onee", code=2).stderr
    one.start().says("and not from abcd-")
    assert "is running" in cli("serve", "client", one.config, code=2).stderr
    cli("silo", "remove", server.config, "one")
    assert "was removed" in cli("silo", "admit", server.config, request, code=2).stderr
    assert "removed" in cli("silo", "members", server.config).stdout


def test_a_newer_admission_counts_only_if_the_same_owner_sent_it(on_loopback):
    consortium, client = on_loopback, on_loopback.client("one")
    config = ClientConfig.read(client.config)
    Enrolment(config)

    def server_address_after_admission(address, folder):
        consortium.serving(address=address, folder=folder)
        consortium.admit(client)
        return Enrolment(config).await_admission(SimpleNamespace(set_state=print))[1].server_address

    assert server_address_after_admission("first.example:7001", "state") == "first.example:7001"
    assert server_address_after_admission("moved.example:7001", "state") == "moved.example:7001"
    assert server_address_after_admission("other.example:7001", "another-owner") == "moved.example:7001"


def test_tables_mean_the_same_in_every_silo(tmp_path):
    def table(name, rows, header="size,kind,label", **options):
        file = write(tmp_path / name, "\n".join([header, *rows * 10]))
        return Csv(categorical=("kind",), **options).shape(file)

    at_server = table("server.csv", ["1,a,no", "3,b,yes", "8,a,maybe"])
    task = SimpleNamespace(encoding=encoding_of(at_server), input_shape=[3], input_mean=[0.0], input_std=[1.0])
    rows = ["3,b,yes", "100,b,no"]
    with pytest.raises(BadSetting, match=r"'kind = c', which the task does not know.*data\.values"):
        as_the_task_reads_it(table("silo.csv", [*rows, "1,c,no"]), task)
    with pytest.raises(BadSetting, match="it has the column 'length', and the task has not"):
        as_the_task_reads_it(table("silo.csv", rows, "length,kind,label"), task)
    with pytest.raises(DataError, match="line 2, column 'label': 'yes' is not listed"):
        table("silo.csv", rows, values={"label": ("no", "maybe")})
    in_silo = as_the_task_reads_it(
        table("silo.csv", rows, values={"kind": "ba", "label": ("yes", "no", "maybe")}), task
    )
    with pytest.raises(BadSetting, match=r"the column size lies over 100 .* another unit"):
        as_the_task_reads_it(table("silo.csv", ["1000,a,no", "3000,b,yes", "8000,a,maybe"]), task)
    with pytest.raises(BadSetting, match="'the class other = maybe', which"):
        as_the_task_reads_it(
            table("silo.csv", ["1,a,no", "3,b,yes", "8,a,maybe"], "size,kind,other", label="other"), task
        )
    with pytest.raises(BadSetting, match=r"the column size is always 0 in the server's data.*data\.ignore"):
        as_the_task_reads_it(
            table("silo.csv", ["240,a,no", "200,b,yes"]), task_of(table("0.csv", ["0,a,no", "0,b,yes"]))
        )
    assert table("constant.csv", ["0.1,a,no", "0.1,b,yes", "0.1,a,yes"]).feature_std[0] == 1
    yes = [data.train.x[data.train.y == 2][0] for data in (at_server, in_silo)]
    assert in_silo.classes == 3 and np.allclose(*yes, atol=1e-5)
    unlisted = as_the_task_reads_it(table("silo.csv", rows), task)
    assert np.allclose(unlisted.train.x, in_silo.train.x, atol=1e-5) and (unlisted.train.y == in_silo.train.y).all()


def task_of(data):
    return SimpleNamespace(encoding=encoding_of(data), input_shape=[*data.input_shape], input_mean=[0], input_std=[1])


@pytest.mark.parametrize("prefix", ["", "long " * 60])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("7,5,u", {"the column a": 7, "the column b": 5, "kind = u": 1}),
        ("?,5,?", {"the column a": 2, "the column b": 5, "a is missing": 1, "kind is missing": 1}),
        ("7,?,v", {"the column a": 7, "the column b": 4, "kind = v": 1}),
    ],
)
@pytest.mark.parametrize("other", [None, "9,6,u"])
def test_a_silos_gaps_are_filled_with_the_tasks_values(tmp_path, row, other, expected, prefix):
    def table(rows):
        lines = [f"{prefix}a,{prefix}b,kind,label", *(f"{row},{label}" for row, label in rows * 10)]
        return Csv(categorical=("kind",)).shape(write(tmp_path / "t.csv", "\n".join(lines)))

    at_server = table([("2,4,u", 0), ("2,4,v", 1), (",4,", 1)])
    in_silo = as_the_task_reads_it(table([(row, 1), (other or row, 0)]), task_of(at_server))
    found = unscaled(at_server, in_silo.train[in_silo.train.y == 1])
    assert {name.replace(prefix, ""): values[0] for name, values in found.items() if values[0]} == expected


def test_silos_agree_on_class_numbers_and_on_the_scale_of_each_sensor(tmp_path):
    def arrays(labels):
        y = np.resize(labels, 20)
        np.savez(tmp_path / "a.npz", x=np.tile(y[:, None, None] * [1.0, 1000.0], (1, 8, 1)), y=y)
        return load("npz", tmp_path / "a.npz")

    for at_server, labels in ([1, 2, 3], [2, 3]), ([1, 2, 3], [3]), ([0, 1, 2], [0, 2]), ([0, 1, 5], [0, 1]):
        server = arrays(at_server)
        x, y = as_the_task_reads_it(arrays(labels), task_of(server)).train
        raw = x[:, 0] * server.feature_std + server.feature_mean
        np.testing.assert_allclose(raw, np.take(at_server, y)[:, None] * [1, 1000], atol=1e-3)
    with pytest.raises(BadSetting, match="'the class y = 0', which the task does not know"):
        as_the_task_reads_it(arrays([0, 1]), task_of(arrays([1, 2])))


def test_a_silo_with_other_gaps_trains_a_model_of_fixed_size_and_says_what_it_filled(plain, tmp_path):
    code = "def build():\n    from torch import nn\n    return nn.Linear(4, 2)"
    keys = {"model": f"{write(tmp_path / 'net.py', code)}:build"}

    def data(name, rows):
        return {"name": "csv", "path": str(write(tmp_path / name, "\n".join(["a,b,label", *rows * 10])))}

    server = plain.serving(rounds=1, clients={"count": 1}, data=data("s.csv", ["1,?,x", "?,2,y", "3,4,y"]), **keys)
    client = plain.client("north", data=data("n.csv", ["1,2,x", "?,3,y"]), **keys)
    plain.gateway.configure()
    plain.start_with(client)
    client.ends()
    server.ends()
    assert plain.rounds()[0]["included"] == "1" and client.log.count("Filled 10 missing cells") == 1


def test_the_configs_of_the_compose_file_give_the_model_of_a_secure_run(tmp_path):
    """With loopback in place of the containers' names."""
    with closing(Consortium(tmp_path)) as consortium:
        clients = [consortium.add("client", f"client-{n}") for n in range(2)]
        for silo in consortium.silos:
            text = (ROOT / "examples" / "silos" / f"{silo.name}.yaml").read_text().replace("mailbox: mailbox", "")
            for other, port in zip(consortium.silos, (7000, 7001, 7002, 7002), strict=True):
                text = text.replace(f"{other.name}:{port}", other.address)
            write(silo.config, text)
        consortium.start_with(*clients)
        for silo in *clients, consortium.server:
            silo.ends()
        simulated = fedwitness.run({"secure_aggregation": True, "report": False}, tmp_path / "run")
        assert final_models(consortium.server, *clients) == {simulated.final_model}
