"""A sweep's page, in a real browser."""

import json
import re
import shutil

import pytest

import fedwitness
from fedwitness.sweeps.attack_names import describe_attacks, key_title
from fedwitness.sweeps.sweep import report_sweep, sweep_view
from tests.support.browser import chromium
from tests.support.running import read_json


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    scenario = {
        "rounds": 1,
        "data": {"samples_per_client": 40},
        "clients": {"names": ["north", "south"]},
        "attacks": [{"name": "drop", "clients": ["south"], "reset": True}],
        "sweep": {"attacks.0.from_round": [1, 2], "clients.batch_size": [8, 16]},
    }
    return fedwitness.run(scenario, tmp_path_factory.mktemp("sweep") / "sweep")


def test_the_page_names_the_attack_and_counts_what_the_audits_found(sweep, tmp_path):
    counts = [len(fedwitness.audit(sweep.folder / row["run"]).findings) for row in sweep.rows]
    assert [row["suspicions"] for row in sweep.rows] == counts and [*map(bool, counts)] == [True, True, False, False]
    with chromium(tmp_path) as browser:
        for width in 1280, 360:
            size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 500}
            browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
            browser.get((sweep.folder / "report.html").as_uri())
            assert browser.execute_script("return document.documentElement.scrollWidth") <= width
            assert browser.find_element("tag name", "th").size["height"] < 100  # Not one letter to a line.
            text = browser.find_element("tag name", "main").text
            assert f"0 proofs and {sum(counts)} suspicions. Suspected: south in 2 runs." in text
            assert "drop: client south; all rounds or from round 2;" in text
            assert "drop from_round / clients.batch_size" in text
        assert browser.execute_script("return [...document.images].every(image => image.naturalWidth > 0)")
        assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []
        browser.find_element("link text", "run 3").click()
        assert sweep.rows[2]["run"] in browser.current_url


def test_a_series_keeps_its_colour_where_another_is_missing_and_no_count_is_made_up(sweep, tmp_path):
    folder = shutil.copytree(sweep.folder, tmp_path / "sweep")
    shutil.rmtree(folder / sweep.rows[0]["run"])
    summary = read_json(file := folder / sweep.rows[1]["run"] / "summary.json")
    file.write_text(json.dumps({key: value for key, value in summary.items() if key != "findings"}))
    page = report_sweep(folder, tmp_path / "page.html", tmp_path / "plots").read_text()
    assert "The findings of 1 completed run are not counted" in page
    assert sweep_view(folder)["pages"].keys() == {row["run"] for row in sweep.rows[1:]}

    def colours(plot):
        legend = (tmp_path / "plots" / f"curves-{plot}.svg").read_text().partition('id="legend_1"')[2]
        return {label: colour for colour, label in re.findall(r"stroke: (#\w+).*?>(\d+) \(n=1\)", legend, re.DOTALL)}

    assert colours(1) == {"16": colours(2)["16"]} and colours(2)["8"] != colours(2)["16"]


def test_attacks_that_only_some_runs_have_and_two_of_one_name():
    flip = {"name": "sign-flip", "clients": 0.25, "from_round": 1, "to_round": None, "direction": None}
    own = flip | {"name": "/home/me/mine.py:Shrink", "clients": 1, "from_round": 2, "to_round": 3, "by": 0.5}
    assert describe_attacks([[], [flip], [own, flip]]) == [
        ("sign-flip", "25% of clients; all rounds; in 2 of the 3 runs"),
        ("Shrink", "1 client; rounds 2 to 3; by 0.5; in 1 of the 3 runs"),
    ]
    assert key_title("attacks.0.clients", [[flip], [own]]) == "attacks.0.clients"
    assert key_title("attacks.1.factor", [[flip, flip]]) == "sign-flip (attacks.1.factor)"
