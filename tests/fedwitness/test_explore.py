"""The live page: its server, and what a real browser shows as a ledger grows."""

import hashlib
import json
import os
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from unittest.mock import Mock
from urllib.parse import urlsplit

import psutil
import pytest
import requests

import fedwitness
from fedwitness.explorer import app, pacing, run_source
from fedwitness.ledger_gateway.embedded import storage
from fedwitness.ledger_gateway.ledger import CannotOpenLedger
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.locks import paused, write_lock
from tests.support.browser import PHONE
from tests.support.browser import page as page
from tests.support.history import model, sql
from tests.support.running import COMMAND, cli, wait_until


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    for module, name, value in (app, "_SOON", 30), (app, "_LATER", 30), (pacing, "BUSY_SHARE", 100):
        monkeypatch.setattr(module, name, value)


def get(url, method="GET", **options):
    with requests.Session() as session:
        session.trust_env = False
        return session.request(method, url, timeout=60, **options)


def news(explorer, last=None):
    return get(f"{explorer.url}news", params=last and {"edition": last["edition"], "after": last["version"]}).json()


def shows(page, selector, text):
    wait_until(lambda: text in page.text(selector))
    return page.settle()


def test_a_run_from_its_start_to_its_end_and_the_reader_keeps_their_place(page, request, tmp_path):
    (tmp_path / "scenario.yaml").touch()
    (tmp_path / "private").mkdir()
    with ExitStack() as running, fedwitness.explore(tmp_path) as explorer:
        running.enter_context(write_lock(tmp_path, 5))
        shows(page.open(explorer.url), "#progress", "Starting")
        history = request.getfixturevalue("history").start(rounds=4)
        history.publish_local("client-0")
        shows(page, "#nodes [data-key=client-0]", "It has answered")
        assert "No answer yet" in page.text("#nodes [data-key=client-1]") and "client-0" in page.texts("#chain li")[-1]
        assert (page.text("#progress"), page.text("#verdict")) == ("Running: round 1 of 4", "Verdict: not yet")
        with paused(RunFolder(tmp_path)):
            shows(page, "#progress", "Paused by a debugger")

        # A selection holds back its own text, and nothing else.
        page.run("getSelection().selectAllChildren(byId('round-title')); document.querySelector('#nodes li a').focus()")
        history.all_publish()
        history.publish_global()
        shows(page, "#progress", "Running: round 2")
        assert page.run("return [String(getSelection()), document.activeElement.text]") == [
            "Who sent what in round 1 of 4",
            "client-0",
        ]
        page.run("getSelection().removeAllRanges()")
        shows(page, "#round-title", "round 2")

        page.resize(PHONE).search("local")
        page.run("window.kept = document.querySelector('#records tr:last-child a'); kept.focus(); scrollTo(0, 50)")
        page.run("getSelection().selectAllChildren(document.querySelector('#records code'))")
        state = "return [scrollY, document.activeElement === kept, String(getSelection()), byId('search').value]"
        before = page.run(state)
        history.all_publish()
        history.publish_global(model(99))
        shows(page, ".badge", "Proof found")
        assert page.run(state) == before and before[:2] == [50, True] and len(page.rows("#records")) == 6

        page.go("#/clients?node=client-1&round=3")
        assert "No answer yet" in page.text("#cell") and not page.is_too_wide()
        history.play_to_the_end()
        running.close()
        shows(shows(page, "#progress", "Finished"), "#cell", "client-1, round 3: Included")
        assert page.go("#/overview").text("#headline") == "The server cheated in round 2"
        page.go("#/training")
        wait_until(lambda: page.run("return document.images[0].naturalWidth"))
    wait_until(lambda: "no longer live" in page.text("#connection"))


def test_the_final_verdict_covers_what_was_changed_after_it_was_checked(history, tmp_path):
    def head():
        return news(explorer)["items"]["parts"]["head"]

    with fedwitness.explore(tmp_path) as explorer:
        with write_lock(tmp_path, 5):
            history.start().all_publish()
            history.publish_global()
            assert "No proof of cheating so far" in head()
            next((tmp_path / "nodes/client-0/models").iterdir()).write_bytes(b"changed")
        wait_until(lambda: "This history was altered" in head())
        assert fedwitness.audit(tmp_path).verdict == "invalid"
        wait_until(lambda: "Stopped before the end" in news(explorer)["items"]["parts"]["status"])
        sql(tmp_path, "DELETE FROM blocks WHERE number = 3")
        wait_until(lambda: "block-missing" in head())


def test_a_ledger_that_could_not_be_read_for_a_moment_is_read_again(history, tmp_path):
    history.start().all_publish()
    history.publish_global(model(99))
    with fedwitness.explore(tmp_path) as explorer:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(storage, "stored_blocks", Mock(side_effect=CannotOpenLedger("database is locked")))
            assert "database is locked" in get(f"{explorer.url}news").text
        wait_until(lambda: "The server cheated in round 1" in get(explorer.url).text)


def test_it_reads_only_when_asked_and_sends_only_what_is_new(history, tmp_path, monkeypatch):
    history.start(rounds=3).all_publish()
    history.publish_global()
    with write_lock(tmp_path), fedwitness.explore(tmp_path) as explorer:
        checked = explorer._source.page.audit.checked
        assert checked["blocks"] == 0 and "round/task/1" in (first := news(explorer))["items"]
        assert news(explorer, first)["items"] == {}
        blocks = checked["blocks"]
        history.publish_local("client-0")
        assert checked["blocks"] == blocks
        assert (second := news(explorer, first))["items"].keys() == {"index/0", "round/task/2", "parts"}
        assert checked["blocks"] == blocks + 1

        history.publish_local("client-1")
        monkeypatch.setattr(pacing.Pacer, "allowance", lambda _: -1.0)
        assert news(explorer, second)["items"] == {}


def test_the_pacer_earns_a_share_of_the_time_and_of_the_idle_cores(monkeypatch):
    clock = SimpleNamespace(now=0.0, idle=0.0, spent=0.0)
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: clock.now, thread_time=lambda: clock.spent))
    for name, value in {"_idle_seconds": lambda: clock.idle, "cores": lambda: 2, "BUSY_SHARE": 0.005}.items():
        monkeypatch.setattr(pacing, name, value)
    with (pacer := pacing.Pacer()).charging():
        clock.spent += 1.1
    clock.now, clock.idle = 10, 3  # A busy run's short waits
    assert pacer.allowance() == pytest.approx(-0.9)
    clock.now, clock.idle = 20, 9
    assert pacer.allowance() == pytest.approx(0.2)
    clock.idle += 1000
    assert pacer.allowance() == 0.5


def test_a_role_that_stays_gets_a_verdict_for_each_task_and_the_reader_chooses_one(
    page, history, tmp_path, monkeypatch
):
    monkeypatch.setattr(run_source, "_QUIET_SECONDS", 0)
    (role := tmp_path / "private/roles/client-0").mkdir(parents=True)
    with write_lock(role), fedwitness.explore(tmp_path) as explorer:
        history.start().play_to_the_end()
        shows(page.open(explorer.url), "#verdict", "Verdict: valid")
        assert page.text("#progress") == "The task is finished" and not page.one("#task").is_displayed()
        history.task_id, history.opening = "task.2", None
        history.start(rounds=5, follows={"task_id": "task", "withdrawn": []})
        shows(page, "#progress", "Running: round 1 of 5")
        assert page.head()["Follows"] == "task" and page.text("#verdict") == "Verdict: not yet"
        page.one("#task option").click()
        assert page.settle().head()["Task"] == "task, finished" and page.head()["rounds"] == "2"
        assert page.click("#bar [data-key=clients]").run("return grid.columns.length") == 2
    page.open(fedwitness.report(tmp_path), "#/overview?task=task&round=1")
    assert page.head()["Task"] == "task, finished"
    assert [row[-1] for row in page.click(".server a").rows("#records")] == ["task", "task"]
    assert page.go("#/overview").head()["Task"] == "task.2, not finished"


def contents(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


def test_it_serves_no_file_changes_none_and_answers_only_to_its_own_name(clean_run, tmp_path):
    folder = shutil.copytree(clean_run.folder, tmp_path / "run")
    attack = {"index": 0, "name": "inversion", "column": "c", "observer": "server", "value": 1, "control": 0}
    attack |= {"value_is": "v", "control_is": "c", "detail": "d"}
    (folder / "summary.json").write_text(json.dumps(clean_run.summary | {"privacy_attacks": [attack]}))
    examples = {"0": {"columns": ["mrs-smith"], "rows": [[[1.0], [1.0]]]}}
    (folder / "private/privacy-attacks.json").write_text(json.dumps({"attacks": [attack], "examples": examples}))
    assert "mrs-smith" in fedwitness.report(folder).read_text()
    before = contents(folder)
    with fedwitness.explore(folder) as explorer:
        url, port = explorer.url, urlsplit(explorer.url).port
        assert explorer._server.socket.getsockname()[0] == "127.0.0.1"
        wait_until(lambda: "Verdict: valid" in get(url).text)
        answer = get(url)
        assert "inversion" in answer.text and "mrs-smith" not in answer.text + get(f"{url}news").text
        policy = answer.headers["Content-Security-Policy"]
        assert policy.startswith("default-src 'none'") and "unsafe" not in policy and "frame-ancestors 'none'" in policy

        names = [
            str(path.relative_to(folder))
            for path in (min((folder / "nodes").rglob("*.safetensors")), *folder.glob("*"))
        ]
        names += ["private/privacy-attacks.json", "records/0", "records/9", "x/report.html", "x/news", "plots/x/y.svg"]
        names += ["static/x", "plots/..%2Fprivate/noise.secret.svg", "%2E%2E/report.html"]
        assert {name: get(url + name).status_code for name in names} == dict.fromkeys(names, 404)
        assert {get(f"{url}news", method).status_code for method in ("POST", "PUT", "DELETE")} == {405}
        hosts = {f"localhost:{port}": 200, "localhost:9": 200, f"other.example:{port}": 400, "127.0.0.1.example": 400}
        assert {host: get(url, headers={"Host": host}).status_code for host in hosts} == hosts
        assert contents(folder) == before

        (folder / "summary.json").write_text("<script>")
        answer = get(f"{url}news")
        assert answer.status_code == 503 and "summary.json is not as" in answer.text
        assert answer.headers["Content-Type"].startswith("text/plain")


def test_a_sweep_links_to_its_runs_live(page, clean_run, tmp_path):
    runs = {name: {"attacks": []} for name in ("first", "second")}
    (tmp_path / "sweep.yaml").write_text(json.dumps({"format": 1, "axes": {"seed": [0, 1]}, "runs": runs}))
    shutil.copytree(clean_run.folder, tmp_path / "stray")
    with fedwitness.explore(tmp_path) as explorer:
        assert "0 of 2 runs completed" in page.open(explorer.url).text("#verdict")
        (tmp_path / "stray").rename(tmp_path / "second")
        shows(page, "#verdict", "1 of 2 runs completed")
        shows(page.click("#run-list a"), "#verdict", "Verdict: valid")
        assert page.browser.current_url == f"{explorer.url}second/report.html"
        assert page.search("block 1")[0][4] == "3 clients, up to 2 rounds"
        (tmp_path / "stray").symlink_to(tmp_path / "second")
        assert {get(f"{explorer.url}{name}/news").status_code for name in ("first", "stray")} == {404}
        page.browser.get("about:blank")


def test_bad_input_gets_one_error(clean_run, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, options, said in [
            ([tmp_path], {}, "holds no ledger/"),
            ([tmp_path / "none"], {}, "is not a folder"),
            ([clean_run, 70_000], {}, "from 1 to 65535"),
            ([clean_run, taken.getsockname()[1]], {}, "already in use. Choose another --port"),
            ([clean_run], {"checkpoint": tmp_path / "none.json"}, "none.json"),
        ]:
            with pytest.raises(fedwitness.InputError, match=said):
                fedwitness.explore(*arguments, **options)
    assert "holds no ledger/" in cli("explore", tmp_path, code=2).stderr


def is_free(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def test_the_command_serves_an_evidence_folder_until_ctrl_c(clean_run, tmp_path):
    fedwitness.evidence(clean_run, tmp_path / "evidence", with_local_models=True)
    command = [*COMMAND, "explore", tmp_path / "evidence", "--checkpoint", clean_run.folder / "checkpoint.json"]
    with (log := tmp_path / "log").open("w") as out:
        process = subprocess.Popen(command, stdout=out, stderr=out)
    try:
        url = wait_until(lambda: "Ctrl-C" in log.read_text() and log.read_text().split()[1], 180)
        wait_until(lambda: "Anchored through block" in get(url).text)
        assert "made from an evidence folder" in get(url).text
        (child,), own = psutil.Process(process.pid).children(), os.nice(0)
        assert child.nice() == own and os.getsid(child.pid) == child.pid
        with write_lock(tmp_path / "evidence", 5):  # As if it were running.
            get(url)
            wait_until(lambda: {os.getpriority(os.PRIO_PROCESS, child.pid), os.nice(0)} == {19, own})
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0 and len(log.read_text().splitlines()) == 1
        wait_until(lambda: is_free(urlsplit(url).port))
    finally:
        process.kill()
        process.wait()
