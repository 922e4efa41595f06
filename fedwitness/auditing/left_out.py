"""Merges into one finding all that stays unchecked because evidence or a silo's folder leaves files out."""

import re
from collections.abc import Container

from fedwitness.network.consortium import SERVER

from ..runs.evidence_manifest import Manifest
from ..runs.folder import RunFolder
from .findings import AuditReport, Finding, Location
from .silo_audit import SiloAudit

# The checks that cannot be made without the clients' models.
_DEPENDENT_CODES = ("aggregate", "exclusion", "payload")
_DIGEST = re.compile(r"([0-9a-f]{64})\.safetensors")
_ASK = "For the rest, ask for evidence --with-local-models."
_ONLY_THE_SERVER = "Without secure aggregation, only the server's folder can show the rest."


def merge_left_out(folder: RunFolder, manifest: Manifest | None, report: AuditReport) -> None:
    """Replace the findings about files that the folder leaves out. One that it should hold keeps its own finding.

    Only unchecked findings are replaced, and by an unchecked one, so a forged manifest cannot change the verdict.
    """
    if manifest:
        left_out = {file.sha256 for file in manifest.left_out}
        _merge(report, left_out, (), "This evidence leaves out the clients'", _ASK)
    elif silos := SiloAudit.all_in(folder):
        left_out = {sha256 for silo in silos.values() for sha256 in silo.left_out}
        clients = {finding.node_id for finding in report.unchecked} - {SERVER}
        _merge(report, left_out, clients, "A silo does not get the other clients'", _ONLY_THE_SERVER)


def _merge(report: AuditReport, left_out: set[str], signers: Container[str | None], subject: str, advice: str) -> None:
    def names_one(finding: Finding) -> bool:
        return finding.code == "model-missing" and (
            finding.node_id in signers or not left_out.isdisjoint(_DIGEST.findall(finding.message))
        )

    if not (tasks := {finding.task_id for finding in report.unchecked if names_one(finding)}):
        return
    report.unchecked[:] = [
        finding
        for finding in report.unchecked
        if not (names_one(finding) or (finding.code in _DEPENDENT_CODES and finding.task_id in tasks))
    ]
    message = (
        f"{subject} own models, so no average was recomputed and no update was looked at. "
        f"The records and the files that it holds were checked. {advice}"
    )
    report.add(Location().unchecked("left-out", None, message))
