"""Runs and checks the examples in the docs, so that they cannot go stale."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fedwitness
from fedwitness.auditing.codes import all_codes
from fedwitness.deployment.config import CONFIGS
from tests.support.running import ROOT, first_scenario, read_json, write

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def save_named_examples(page, folder):
    """Save each example whose first line is a comment with its file's name."""
    for code in (*examples(page, "python"), *examples(page, "yaml")):
        if name := re.match(r"# (\S+\.(?:py|yaml))\n", code):
            write(folder / name[1], code)


def without_numbers(text):
    """Remove spaces, figures and digests, which depend on the CPU and on the order in which clients publish."""
    return re.sub(r"\b(?:[0-9a-f]{8,}|\d+)\b|\s+", "", text)


def headings(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", text)]


@pytest.mark.parametrize(
    ("page", "number"),
    [
        ("README.md", 0),
        ("docs/scenarios.md", 2),
        ("docs/attacks.md", 1),
        *((f"docs/{n}.md", 0) for n in ("data", "models", "defences", "nlafl", "witnesses")),
    ],
)
def test_a_documented_scenario_runs(page, number, tmp_path):
    save_named_examples(page, tmp_path)
    scenario = write(tmp_path / "s.yaml", examples(page, "yaml")[number])
    result = fedwitness.run(scenario, tmp_path / "run")
    assert (result.audit.verdict, result.summary["warnings"]) == ("valid", [])


@pytest.mark.parametrize("page", ["attacks", "plug-ins", "scenarios", "secure-attacks", "sweeps", "tutorial-attack"])
def test_a_pages_first_scenario_is_accepted(page, tmp_path):
    save_named_examples(f"docs/{page}.md", tmp_path)
    scenario = write(tmp_path / "s.yaml", examples(f"docs/{page}.md", "yaml")[0])
    assert first_scenario(scenario) != first_scenario({})


def follow(page, folder, count=None):
    """Run a tutorial's commands, and check that each prints what the page shows."""
    save_named_examples(page, folder)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for commands, shown in zip(examples(page, "sh")[:count], examples(page, "text"), strict=True):
        done = subprocess.run(
            ["sh", "-c", commands], cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )
        printed = without_numbers(done.stdout + done.stderr)
        assert [line for line in shown.splitlines() if line != "..." and without_numbers(line) not in printed] == []


@pytest.mark.parametrize(("page", "count"), [("docs/tutorial-audit.md", None), ("docs/replay.md", 1)])
def test_a_pages_commands_print_what_it_shows(page, count, tmp_path):
    follow(page, tmp_path, count)


def test_the_trace_tutorial_removes_a_backdoor_that_passed_the_audit(tmp_path):
    follow("docs/tutorial-trace.md", tmp_path)
    run, repair = (read_json(tmp_path / "runs" / name / "summary.json") for name in ("backdoor", "backdoor-repair-1"))
    assert fedwitness.audit(tmp_path / "runs/backdoor").findings == [] and run["metrics"]["backdoor_success"] > 0.9
    assert (repair["parent"]["barred"], repair["verdict"]) == (["client-2", "client-7"], "valid")
    assert repair["metrics"]["backdoor_success"] < 0.05 and repair["accuracy"] > run["accuracy"] - 0.01


def test_the_demo_tutorials_configs_are_accepted(tmp_path):
    save_named_examples("docs/tutorial-demo.md", tmp_path)
    served = re.findall(r"fedwitness serve (\w+) (\S+)", "".join(examples("docs/tutorial-demo.md", "sh")))
    configs = {file: CONFIGS[role].read(tmp_path / file) for role, file in served}
    gateway = configs.pop("gateway.yaml")
    assert {config.gateway for config in configs.values()} == {gateway.address}
    assert [config.scenario().clients.count for config in configs.values()] == [2, 2, 2]


def test_the_attack_tutorial_is_the_example_that_the_sweeps_are_tested_on():
    page = "docs/tutorial-attack.md"
    assert examples(page, "python") == ["# my_attack.py\n" + (ROOT / "examples/my_attack.py").read_text()]
    assert (ROOT / "examples/sweep.yaml").read_text().endswith(examples(page, "yaml")[1])


def test_every_built_in_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    names = [
        entry["name"] for kind, entries in fedwitness.catalogue().items() if kind != "scenarios" for entry in entries
    ]
    assert len(names) > 60
    assert [name for name in names if not re.search(rf"[`\[ ]{name}[`\],]", text)] == []


def test_the_documented_defaults_are_the_defaults(tmp_path):
    documented = write(tmp_path / "s.yaml", examples("docs/scenarios.md", "yaml")[1])
    assert first_scenario(documented) == first_scenario({})


def test_the_documented_defaults_name_every_key():
    block = examples("docs/scenarios.md", "yaml")[1]
    defaults = first_scenario({}).model_dump()
    keys = {*defaults, *(key for section in ("data", "clients", "server", "network") for key in defaults[section])}
    assert keys - set(re.findall(r"(?m)^ *(\w+):", block)) == {"workers"}


@pytest.mark.parametrize(("page", "said"), [("commands", "valid []"), ("debugging", "6 ['client-3'] 0.9")])
def test_the_python_example_runs(page, said, tmp_path):
    (code,) = examples(f"docs/{page}.md", "python")
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert said in done.stdout


def test_the_architecture_page_leads_through_at_most_eight_files():
    files = re.findall(r"(?m)^\d+\. `(\S+\.py)`", (ROOT / "docs" / "architecture.md").read_text())
    assert 0 < len(files) <= 8
    assert [file for file in files if not (ROOT / file).is_file()] == []


def test_every_finding_is_documented():
    page = (ROOT / "docs" / "audit.md").read_text()
    assert len(all_codes()) > 20
    assert {code for code in all_codes() if f"`{code}`" not in page} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (target := page.parent / (file or page.name)).is_file()
        assert not anchor or anchor in headings(target)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    folders = "attacks|chaincode|examples|fedwitness|fl_nodes|interceptor|ledger_gateway|network|scripts|tests"
    named = re.findall(rf"[`\s]((?:{folders})/[\w/.-]*(?:\.py|\.yaml|/))[`\s]", page.read_text())
    assert [name for name in named if not (ROOT / name).exists()] == []
