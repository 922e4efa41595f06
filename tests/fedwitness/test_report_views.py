"""What a reader does with a run's page, in a real browser, on a desktop and on a phone."""

import json

import pytest
from selenium.webdriver import Keys

import fedwitness
from fedwitness.auditing.codes import all_codes
from fedwitness.auditing.findings import AuditReport, Location
from fedwitness.auditing.silo_audit import SiloAudit
from fedwitness.chaincode.transactions import RECORD_TYPES
from fedwitness.reporting import glossary, run_page
from fedwitness.reporting.record_rows import kind_of
from fedwitness.reporting.verdict import headline
from tests.support.browser import DESKTOP, PHONE
from tests.support.browser import page as page
from tests.support.in_process import play
from tests.support.large_history import made_up

NAMES = ["st-mary", "client-5", "client-50", "round-hill"]


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """Three of four are drawn for each of 9 rounds. No file of st-mary arrives, and the server cheats in round 3."""
    keys = {"rounds": 9, "clients": {"names": NAMES, "per_round": 3}}
    attacks = [{"name": "replace-global", "from_round": 3, "to_round": 3}]
    folder = tmp_path_factory.mktemp("views")
    play(folder, lambda caller, holder, path: holder == "st-mary", attacks=attacks, **keys)
    return fedwitness.report(folder), fedwitness.ledger(folder)


def local(ledger, node):
    return next(record for record in reversed(ledger) if record["node_id"] == node)


def test_the_head_says_who_cheated_and_leads_to_the_evidence(page, played):
    report, ledger = played
    assert page.open(report).text("#headline") == "The server cheated in round 3"
    proof, suspicion = page.texts(".headline .charges li")
    assert proof.startswith("proof The server, in round 3 It published") and suspicion.startswith("suspicion st-mary,")
    assert all(words in page.text(".key") for words in ("rule was broken", "honest cause", "nobody's data"))
    assert "hidden backdoor" in page.click(".key a").text("[data-view=limits]")

    signed = next(record for record in ledger if (record["role"], record["round_id"]) == ("global", 4))
    assert page.back().click(".charges a").rows("#evidence-records")[0][3] == str(signed["block"])
    assert page.click(".shaded a").fields()["sha256"] == signed["sha256"]
    assert "wrong-aggregate" in page.text("[data-view=record] .charges")


def test_a_record_opens_to_all_its_fields_and_says_whether_it_was_used(page, played):
    report, ledger = played
    lost, used, last = local(ledger, "st-mary"), local(ledger, "client-5"), local(ledger, "server")
    assert page.open(report, f"#/record?block={lost['block']}").text("#use").startswith("Not used. Left out")
    assert "(unreachable)" in page.text("#use") and page.click("#use a").fields()["excluded"] == "st-maryunreachable"
    assert page.go(f"#/record?block={used['block']}").text("#use").startswith("Used")
    assert page.fields().keys() == used.keys() - {"tx_id"} | {"transaction"}
    assert (page.fields()["sha256"], page.fields()["transaction"]) == (used["sha256"], used["tx_id"])

    for button, copied in ("[aria-label='Copy sha256']", used["sha256"]), ("[data-view=record] > p button", None):
        page.run("byId('search').value = ''; byId('search').oninput = null")
        page.click(button).one("#search").send_keys(Keys.CONTROL, "v")
        pasted = page.one("#search").get_attribute("value")
        assert pasted == copied if copied else json.loads(pasted).items() < used.items()

    (row,) = page.search(f"block {last['block']}")
    assert "accuracy" not in row[4] and "not this model's accuracy" in page.click("#records a").text("#fields")


def test_search_takes_what_people_type(page, played):
    report, ledger = played
    page.open(report)
    mine, marys = local(ledger, "client-5"), local(ledger, "st-mary")
    number, block, digest = mine["round_id"], mine["block"], mine["sha256"]
    typed = [
        f"client-5 round {number}",
        f"Round {number}, Client 5",
        f"the local model of client5 in round #{number}",
        f"client\N{EN DASH}5 r{number}",
        f"node:client-5 round:{number}",
        f"block {block}",
        f" Block: {block}.",
        f"{digest[:12].upper()}\N{HORIZONTAL ELLIPSIS}",
        f'"{digest}.safetensors"',
        f"sha256:{digest}",
    ]
    assert [words for words in typed if [row[3] for row in page.search(words)] != [str(block)]] == []
    assert [row[3] for row in page.search(f"St. Mary round {marys['round_id']}")] == [str(marys["block"])]
    assert [row[0] for row in page.search(mine["provenance"]["commitment_sha256"][:9])][:2] == ["Join", "Local model"]
    assert {row[1] for row in page.search("client-5")} == {"client-5"}
    assert {row[1] for row in page.search("round-hill")} == {"round-hill"}
    assert {row[2] for row in page.search("rounds 2-3")} == {"after 1", "2", "after 2", "3", "after 3"}
    assert page.search("(nobody") == [] and page.text("#meaning") == "0 records with “(nobody”."


def idle_cell(ledger):
    """Gives a round after the first, and a client that it did not draw."""
    opening = next(record for record in ledger if (record["role"], record["round_id"]) == ("global", 2))
    return 2, next(name for name in NAMES if name not in opening["cohort"])


def test_every_cell_gives_its_own_reason_by_keyboard_and_by_mouse(page, played):
    report, ledger = played
    cohorts = {record["round_id"]: record["cohort"] for record in ledger if record["role"] == "global"}
    page.open(report, "#/clients").run("byId('notable').focus()")
    assert page.press(Keys.TAB, Keys.DOWN, Keys.RIGHT, Keys.RIGHT).text("#cell").startswith("server, round 3: By its")
    assert "proof It published" in page.text("#cell")
    for name in sorted(NAMES, key=lambda name: (len(name), name)):
        fate = "Not drawn" if name not in cohorts[3] else "Left out" if name == "st-mary" else "Included"
        assert page.press(Keys.DOWN).text("#cell").startswith(f"{name}, round 3: {fate}")
    assert page.press(Keys.END, Keys.PAGE_UP, Keys.ENTER).rows("#records")[0][:3] == [
        "Global model",
        "server",
        "after 8",
    ]
    assert page.back().text("#cell").startswith("server, round 9")

    number, idle = idle_cell(ledger)
    page.point_at(number, "server")
    assert page.point_at(number, idle).startswith(f"{idle}, round {number}: Not drawn")
    assert page.search(f"{idle} round {number}") == [] and "Not drawn" in page.text(".answer")


def test_back_reload_and_a_sent_link_show_the_same_view(page, played):
    page.open(played[0]).one("#search").send_keys("local", Keys.ENTER)
    second = page.settle().click(".pager [data-key=Next]").rows("#records")
    assert second and page.text("[data-view=ledger] .pager span") == "26 to 27 of 27"
    first = page.back().rows("#records")
    page.middle_of("#records tr:last-child a")
    top, sent = page.run("return scrollY"), page.browser.current_url
    fields = page.click("#records tr:last-child a").fields()
    assert top > 0 == page.run("return scrollY") and page.run("return document.activeElement.dataset.view") == "record"
    page.browser.refresh()
    assert page.settle().fields() == fields
    assert page.back().rows("#records") == first and page.run("return scrollY") == top
    assert page.open(sent).rows("#records") == first and page.one("#search").get_attribute("value") == "local"
    for nonsense in "#/constructor", "#/record?block=x&at=-1", "#/clients?node=%&round=99&zoom=x", "#/findings?page=99":
        assert page.go(nonsense).text("[data-view]:not([hidden]) h2")


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_no_view_is_wider_than_the_screen(page, played, size):
    page.resize(size).open(played[0])
    tabs = page.run("return [...document.querySelectorAll('#bar nav a')].map(tab => tab.hash)")
    views = [*tabs, "#/limits", "#/record?block=1", "#/evidence?kind=proof"]
    assert len(tabs) == 6 and [view for view in views if page.go(view).is_too_wide()] == []


def test_a_phone_needs_only_taps(page, played):
    report, ledger = played
    page.resize(PHONE).open(report)
    assert page.tap(*page.middle_of("#later")).text("#round-title") == "Who sent what in round 4 of 9"
    page.tap(*page.middle_of("#bar [data-key=clients]"))
    number, idle = idle_cell(ledger)
    assert page.tap(*page.cell(number, idle)[:2]).text("#cell").startswith(f"{idle}, round {number}: Not drawn")
    lost = local(ledger, "st-mary")
    page.tap(*page.cell(lost["round_id"], "st-mary")[:2]).tap(*page.middle_of("#cell-records"))
    assert page.tap(*page.middle_of("#records td:nth-child(5)")).fields()["sha256"] == lost["sha256"]


def test_a_cell_does_not_pass_the_servers_word_off_as_fact(page, played):
    included = next(one for one in played[1] if (one["role"], one["round_id"]) == ("global", 4))["included"][0]
    assert "Included in the new global model, says the server." in page.open(played[0]).point_at(3, included)


def test_the_box_under_the_grid_shrinks_again_on_a_wider_screen(page, played):
    def height():
        return page.run("render(false); return byId('cell').offsetHeight")

    page.open(played[0], "#/clients?node=server&round=3")
    wide = height()
    page.resize(PHONE)
    assert height() > wide
    page.resize(DESKTOP)
    assert height() == wide


def test_a_silo_that_stopped_without_a_finding_is_not_called_a_suspicion(page, tmp_path):
    timeline, audit = made_up(tmp_path, ["north", "south"], 1)
    SiloAudit(stopped="a fork").write(timeline.folder, "north")
    assert page.open(run_page.write_run_page(timeline, audit)).text(".badge") == "A silo has stopped"


def test_a_task_counts_only_its_own_suspects(page, tmp_path):
    timeline, _ = made_up(tmp_path, ["north", "south"], 1)
    audit = AuditReport()
    for audit.current_task, silo in ("an-earlier-task", "north"), (timeline.task.task_id, "south"):
        audit.add(Location(1).suspicion("transfer-failed", silo, ""))
    assert page.open(run_page.write_run_page(timeline, audit)).head()["clients suspected"] == "1"


def test_a_file_that_would_be_too_large_says_what_it_leaves_out(page, tmp_path, monkeypatch):
    monkeypatch.setattr(run_page, "MAX_RECORD_BYTES", 120_000)
    page.open(run_page.write_run_page(*made_up(tmp_path, [f"client-{n}" for n in range(100)], 9)), "#/ledger")
    assert (
        "too large for one file" in page.text("[data-view=ledger]")
        and "closes round 1" in page.search("round 1 global")[1][4]
    )
    assert page.search("client-7 round 9")[0][:3] == ["Local model", "client-7", "9"]
    assert "leaves out this record's fields" in page.click("#records a").text("[data-view=record]")


def test_only_a_proof_against_a_node_is_called_cheating():
    def title(*findings, is_final=True, stopped=()):
        (report := AuditReport()).add(*findings)
        return headline(report, is_final, stopped).title

    doubt = Location(2, 9).suspicion("transfer-failed", "north", "")
    proofs = [Location(number, 9).proof("wrong-tag", "north", "") for number in (1, 3, 4, 5)]
    assert title() == "The audit found no cheating" and title(doubt, is_final=False) == "No proof of cheating so far"
    assert title(doubt) == "No proof of cheating, but something looks wrong"
    assert title(doubt, Location().unchecked("pruned", None, "")).endswith("not everything could be checked")
    assert title(stopped=["north"]) == "No proof in this folder, but north stopped on what it found"
    assert title(doubt, *proofs, is_final=False) == "north cheated in rounds 1, 3 to 5"
    assert title(Location(2).proof("wrong-tag", "north@1a2b-3c4d", "")).startswith("The holder of another key under")
    assert title(doubt, Location(block=4).proof("block-link", None, "")) == "This history was altered or damaged"


def test_every_type_of_record_has_plain_words():
    examples = (kind.schema.model_construct() for kind in RECORD_TYPES if kind.method != "metadataPublish")
    assert {*map(kind_of, examples), "global", "local"} == glossary.KINDS.keys()
    assert glossary.FINDINGS.keys() <= all_codes()
