"""The registry of checks, the driver that calls them, and the report."""

import ast
import inspect
import re
from typing import ClassVar

import pytest

import fedwitness
from fedwitness.auditing.checks import registry
from fedwitness.auditing.checks.base import Check
from fedwitness.auditing.checks.finish import FinishCheck
from fedwitness.auditing.codes import all_codes
from fedwitness.auditing.findings import Location
from fedwitness.chaincode import records
from tests.support.running import ROOT

MAKERS = r'(?:\.proof|\.suspicion|\.unchecked|\.note|Pattern|BrokenChain)\(\s*"([a-z-]+)"'


def test_each_file_of_checks_holds_one_registered_check():
    files = set((ROOT / "fedwitness/auditing/checks").glob("[a-z]*.py"))
    classes = [
        (path.stem, node.name)
        for path in files
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef) and "Check" in map(ast.unparse, node.bases)
    ]
    assert sorted(classes) == sorted((check.__module__.rpartition(".")[2], check.__name__) for check in registry.CHECKS)
    assert len(dict(classes)) == len(files - {path for path in files if path.stem in ("base", "registry")})


@pytest.mark.parametrize("check", registry.CHECKS)
def test_a_check_declares_every_code_in_its_file(check):
    codes = set(re.findall(MAKERS, inspect.getsource(inspect.getmodule(check))))
    assert codes and codes <= set(check.codes)


def test_all_codes_are_listed():
    sources = [*ROOT.glob("fedwitness/auditing/**/*.py"), *ROOT.glob("ledger_gateway/**/*.py")]
    assert {code for path in sources for code in re.findall(MAKERS, path.read_text())} <= all_codes()


def test_an_undeclared_code_fails_the_audit(history, tmp_path, monkeypatch):
    history.start()
    monkeypatch.setattr(FinishCheck, "codes", ())
    (failure,) = fedwitness.audit(tmp_path).unchecked
    assert failure.code == "audit-failed" and "FinishCheck does not declare the code 'unfinished'" in failure.message


def test_a_record_that_no_check_covers_is_unchecked(history, tmp_path, monkeypatch):
    history.start().play_to_the_end()
    monkeypatch.setattr(registry, "CHECKS", [check for check in registry.CHECKS if records.Finish not in check.covers])
    report = fedwitness.audit(tmp_path)
    assert (report.verdict, [(f.code, f.block) for f in report.unchecked]) == ("incomplete", [("uncovered-record", 15)])


def test_a_registered_check_sees_each_round_as_it_closes(history, tmp_path, monkeypatch):
    class Counting(Check):
        codes: ClassVar = ("counted",)

        def on_round(self, round, context):
            yield Location(round.number, round.closing_record.block).note("counted", None, f"{len(round.models)}")

    history.start().play_to_the_end()
    monkeypatch.setattr(registry, "CHECKS", [*registry.CHECKS, Counting])
    notes = fedwitness.audit(tmp_path).notes
    assert [(f.round_id, f.block, f.message, f.task_id) for f in notes] == [(1, 10, "3", "task"), (2, 14, "3", "task")]


def test_a_notebook_shows_proofs_first_and_text_as_text():
    report = fedwitness.AuditReport()
    assert "valid" in report._repr_html_() and "<table" not in report._repr_html_()
    report.add(*(Location(n).suspicion("transfer-failed", "client-1", "lost") for n in range(300)))
    report.add(Location(2, 9).proof("wrong-cohort", "server", "<script>alert(1)</script>"))
    page = report._repr_html_()
    assert "<script>" not in page and page.index("&lt;script&gt;") < page.index("lost")
    assert "invalid" in page and page.count("<tr>") == 201 and "101 more" in page
