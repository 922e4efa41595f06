"""Declares a model's structure for a task, and says whether another model has it."""

import ast
import sys
from pathlib import Path, PurePath
from typing import Any

from fedwitness.chaincode import records
from fedwitness.fl_nodes.learning.engine import Trace

from ..plugins.digests import joint_digest
from ..plugins.experiments import MODEL
from ..plugins.files import source_digest, split_file_reference
from ..plugins.helpers import helper_files
from ..plugins.object_names import PREFIX
from ..plugins.parameters import with_texts
from ..settings.groups import PlugIn


def declared_parameters(model: PlugIn) -> dict[str, Any]:
    """Return a built-in model's parameters, with a file by its name alone. Those of a user's model stay private."""
    given = model.parameters.items() if model.name in MODEL.built_in else ()
    return {key: PurePath(value).name if isinstance(value, str) else value for key, value in given if value is not None}


def declared_structure(model: PlugIn, trace: Trace) -> records.Structure:
    """Return what a task pins of a model, given what its engine has traced."""
    python = {} if trace.sha256 else {"python": f"{sys.version_info.major}.{sys.version_info.minor}"}
    return records.Structure(
        source_sha256=_source_digest(model),
        trace_sha256=trace.sha256,
        trace_varies=trace.varies,
        libraries=dict(trace.libraries) | python,
    )


def has_structure(own: records.ModelSpec, pinned: records.ModelSpec) -> bool | None:
    """Whether the model `own`, such as a `Learner`'s `spec`, has the structure of a task's. None if it cannot be told.

    It is False only where a silo with the same libraries as this process is refused, whatever its seed and data.
    """
    mine, theirs = own.structure, pinned.structure
    if not (mine and theirs):
        return None
    is_stable = bool(mine.trace_sha256 and theirs.trace_sha256) and not (mine.trace_varies or theirs.trace_varies)
    if mine.source_sha256 == theirs.source_sha256 or (is_stable and mine.trace_sha256 == theirs.trace_sha256):
        return True
    if _other_version(mine, theirs):
        return None
    # Two pickles of one object may differ, so an object's source settles nothing.
    are_files = not (own.name.startswith(PREFIX) or pinned.name.startswith(PREFIX))
    return False if is_stable or (are_files and not (mine.trace_sha256 or theirs.trace_sha256)) else None


def structure_mismatch(own: records.ModelSpec, pinned: records.ModelSpec) -> str | None:
    """Say why the model `own` may not train in a task, or return None if it may."""
    mine, theirs, verdict = own.structure, pinned.structure, has_structure(own, pinned)
    if verdict or not (mine and theirs) or _other_version(mine, theirs):
        return None
    start = f"{own.name} has the tensors of the task's model, {pinned.name!r}, but"
    settings = f" with {pinned.parameters}" if pinned.parameters else ""
    is_built_in = pinned.name in MODEL.built_in
    same = f"Name {pinned.name} here{settings}." if is_built_in else "Use the server's file and parameters."
    has_other_trace = mine.trace_sha256 and theirs.trace_sha256 and mine.trace_sha256 != theirs.trace_sha256
    if has_other_trace and not theirs.trace_varies:
        return f"{start} another structure: its operations, their settings or their wiring differ. {same}"
    if verdict is False or has_other_trace:
        return f"{start} other code or parameters, which the task pins because that model has no fixed trace. {same}"
    return None


def structure_doubt(own: records.ModelSpec, pinned: records.ModelSpec) -> str | None:
    """Say why `has_structure` cannot tell, or return None if it can."""
    if has_structure(own, pinned) is not None:
        return None
    if not (own.structure and pinned.structure):
        return "the task does not pin its model's structure"
    cause = _other_version(own.structure, pinned.structure) or "one of the two has no fixed trace"
    return f"{own.name} has other code or parameters than the task's model, and {cause}"


def _other_version(mine: records.Structure, theirs: records.Structure) -> str | None:
    for name, version in mine.libraries.items():
        if theirs.libraries.get(name, version) != version:
            return f"the task was made with {name} {theirs.libraries[name]!r}, not {version!r}"
    return None


def _source_digest(model: PlugIn) -> str:
    """Digest a model's code and parameters, without the names and places of files, which differ from host to host."""
    parameters = MODEL.defaults(MODEL.find(model.name)) | with_texts(MODEL, model, lambda t: "" if t.file else t.value)
    code: object = source_digest(model.name) or model.name
    if reference := split_file_reference(model.name):
        helpers = sorted(_code_digest(file) for file in helper_files(model.name) if file.stat().st_size)
        code = [_code_digest(Path(reference[0])), reference[1], helpers]
    return joint_digest([code, sorted(parameters.items())])


def _code_digest(file: Path) -> str:
    """Digest a file's syntax tree, which has no comments or layout, without its docstrings."""
    try:
        return joint_digest(_plain(ast.parse(source := file.read_bytes())))
    except (SyntaxError, ValueError, RecursionError):  # A file that an import may name need not be one that runs.
        return joint_digest(source)


def _plain(node: Any) -> Any:
    if isinstance(node, list):
        return [_plain(item) for item in node if not (isinstance(item, ast.Expr) and type(item.value) is ast.Constant)]
    if not isinstance(node, ast.AST):
        return repr(node)
    # Later versions of Python add fields, which are empty in code that earlier ones can run.
    return [type(node).__name__, {name: _plain(part) for name, part in ast.iter_fields(node) if part not in (None, [])}]
