"""Merges into one finding all that stays unchecked because an evidence folder leaves files out."""

import re

from ..runs.evidence_manifest import Manifest
from .findings import AuditReport, Finding, Location

# The checks that cannot be made without the clients' models.
_DEPENDENT_CODES = ("aggregate", "exclusion", "payload")
_DIGEST = re.compile(r"([0-9a-f]{64})\.safetensors")


def merge_left_out(manifest: Manifest, report: AuditReport) -> None:
    """Replace the findings about files that the manifest leaves out. One that it should hold keeps its own finding.

    Only unchecked findings are replaced, and by an unchecked one, so a forged manifest cannot change the verdict.
    """
    left_out = {file.sha256 for file in manifest.left_out}

    def names_one(finding: Finding) -> bool:
        return finding.code == "model-missing" and not left_out.isdisjoint(_DIGEST.findall(finding.message))

    if not (tasks := {finding.task_id for finding in report.unchecked if names_one(finding)}):
        return
    report.unchecked[:] = [
        finding
        for finding in report.unchecked
        if not (names_one(finding) or (finding.code in _DEPENDENT_CODES and finding.task_id in tasks))
    ]
    message = (
        "This evidence leaves out the clients' own models, so no average was recomputed and no update was looked at. "
        "The records and the files that it holds were checked. For the rest, ask for evidence --with-local-models."
    )
    report.add(Location().unchecked("left-out", None, message))
