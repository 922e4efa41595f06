"""Prints what an evidence folder holds, and what it leaves out."""

import shlex
from collections import Counter
from collections.abc import Sequence
from typing import get_args

from rich.filesize import decimal

from ..evidence_folder.declared_privacy import describe_privacy
from ..evidence_folder.writing import Evidence
from ..runs.evidence_manifest import FileKind, ListedFile
from .output import counted, out, say, text

# Each kind's noun, and what follows it.
_NAMES: dict[FileKind, tuple[str, str]] = {
    "global-model": ("global model", ""),
    "frozen-tensors": ("file", " of frozen tensors"),
    "sum": ("sum", " of masked vectors"),
    "server-payload": ("payload", " of the server"),
    "server-model": ("model", " trained on the server's samples"),
    "scores": ("file", " of scores on the server's samples"),
    "disputed-vector": ("masked vector", " of disputed or unconfirmed attempts"),
    "masked-vector": ("masked vector", ""),
    "single-client-model": ("global model", " revealing one client's own"),
    "local-model": ("local model", ""),
    "client-payload": ("payload", " of clients"),
}


def print_evidence(evidence: Evidence) -> None:
    manifest = evidence.manifest
    say(text(f"{evidence.folder} holds", "bold"))
    blocks = counted(manifest.checkpoint.height, "block")
    say(f"  the ledger of {', '.join(manifest.tasks)}: {blocks}, with the nodes' names, certificates and records")
    _print_kinds(manifest.files)
    say("  checkpoint.json, and the manifest evidence.json")
    say(text("Left out", "bold"))
    _print_kinds(manifest.left_out)
    say("  keys, secrets, data, the scenario, the results and the report")
    if manifest.missing:
        say(text("Missing from the source", "bold yellow"))
        _print_kinds(manifest.missing)
    if manifest.privacy:
        say(text("Differential privacy", "bold"))
        for sentence in describe_privacy(manifest.privacy):
            say(f"  {sentence}")
    out.print()
    for notice in manifest.notices:
        say(text("Note: ", "bold yellow"), notice)
    say(f"Check it with: fedwitness audit {shlex.quote(str(evidence.folder))}")


def _print_kinds(files: Sequence[ListedFile]) -> None:
    counts, sizes = Counter(file.kind for file in files), Counter[str]()
    for file in files:
        sizes[file.kind] += file.size or 0
    for kind in get_args(FileKind):
        if counts[kind]:
            noun, rest = _NAMES[kind]
            say(f"  {counted(counts[kind], noun)}{rest}" + (f" ({decimal(sizes[kind])})" if sizes[kind] else ""))
