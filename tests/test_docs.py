"""The examples in the docs are run, so they cannot go stale."""

import re
import subprocess
import sys

import pytest

import fedwitness
from tests.support.running import ROOT, first_scenario, write

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    ("page", "number"),
    [
        ("README.md", 0),
        ("docs/scenarios.md", 1),
        *((f"docs/{n}.md", 0) for n in ("data", "models", "attacks", "defences", "nlafl")),
    ],
)
def test_a_documented_scenario_runs(page, number, tmp_path):
    for code in examples(page, "python"):
        write(tmp_path / code.split()[1], code)
    result = fedwitness.run(write(tmp_path / "s.yaml", examples(page, "yaml")[number]), tmp_path / "run")
    assert (result.audit.verdict, result.summary["warnings"]) == ("valid", [])


def test_the_tutorial_is_the_example_that_the_sweeps_are_tested_on():
    assert examples("docs/plug-ins.md", "python") == ["# my_attack.py\n" + (ROOT / "examples/my_attack.py").read_text()]
    assert (ROOT / "examples/sweep.yaml").read_text().endswith(examples("docs/plug-ins.md", "yaml")[0])


def test_every_built_in_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    names = [
        entry["name"] for kind, entries in fedwitness.catalogue().items() if kind != "scenarios" for entry in entries
    ]
    assert len(names) > 60
    assert [name for name in names if not re.search(rf"[`\[ ]{name}[`\],]", text)] == []


def test_the_documented_defaults_are_the_defaults(tmp_path):
    documented = write(tmp_path / "s.yaml", examples("docs/scenarios.md", "yaml")[0])
    assert first_scenario(documented) == first_scenario({})


@pytest.mark.parametrize(("page", "said"), [("commands", "valid []"), ("debugging", "6 ['client-3'] 0.9")])
def test_the_python_example_runs(page, said, tmp_path):
    (code,) = examples(f"docs/{page}.md", "python")
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert said in done.stdout


def test_every_finding_is_documented():
    sources = [*ROOT.glob("fedwitness/auditing/**/*.py"), *ROOT.glob("ledger_gateway/**/*.py")]
    pattern = r'(?:\.prove|\.suspect|BrokenChain)\(\s*"([a-z-]+)"'
    codes = {code for path in sources for code in re.findall(pattern, path.read_text())}
    assert len(codes) > 20
    assert {code for code in codes if f"`{code}`" not in (ROOT / "docs" / "audit.md").read_text()} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        if not anchor:
            assert (page.parent / file).is_file()
            continue
        headings = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.MULTILINE)
        assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
