"""Compares the task that a ledger holds with the one that its scenario gives today."""

from pathlib import PurePath
from typing import Any

from fedwitness.chaincode.records import Rule, Task

from .structure import structure_mismatch

_RULES = ("cohort_rule", "aggregator", "defenses", "algorithm", "server_optimizer", "schedule", "objective")


def changed_terms(stored: Task, today: Task, weighting: str, fits: bool) -> list[str]:
    """Return the names of the terms that differ. What the stored task's release did not declare is not compared.

    `weighting` is the scenario's own word for it, and `fits` whether today's model has the stored task's tensors.
    """

    def comparable(task: Task) -> dict[str, Any]:
        terms = task.terms
        terms.pop("rules_version", None)
        terms.pop("commitments", None)
        if (stored.rules_version, stored.weighting, weighting) == (1, "samples", "auto"):
            del terms["weighting"]  # That was the default then, under every rule.
        for name in "tensors", "frozen", "tied":  # `fits` compares these, and the limit on size follows from them.
            terms["model"].pop(name, None)
        del terms["max_model_size"]
        for name in "structure", "parameters":  # One structure may have other digests, as with another PyTorch.
            terms["model"].pop(name, None)
        if not stored.witnesses:
            terms.pop("witnesses", None)
        if not stored.server_data_sha256:
            terms.pop("server_data_sha256", None)
        for name in "input_shape", "encoding", "reading":
            if not getattr(stored.model, name):
                terms["model"].pop(name, None)
        if stored.rules_version == 1 and stored.model.encoding and (encoding := terms["model"].get("encoding")):
            # The first release cut long names short, and made no remarks on spelling after the classes.
            encoding["meaning"] = [name[:140] for name in encoding["meaning"][: len(stored.model.encoding.meaning)]]
        for key in _RULES:
            declared = zip(
                _listed(terms.get(key)), _listed(getattr(stored, key)), _listed(getattr(today, key)), strict=False
            )
            for rule, then, now in declared:
                _drop_unpinned(rule, then, now, stored.rules_version)
        return terms

    then, now = comparable(stored), comparable(today)
    is_same_model = fits and not structure_mismatch(today.model, stored.model)
    return ["model"] * (not is_same_model) + [name for name in then | now if now.get(name) != then.get(name)]


def _listed(rules: Any) -> list[Any]:
    return rules if isinstance(rules, list) else [rules] if rules else []


def _drop_unpinned(rule: dict[str, Any], stored: Rule, today: Rule, rules_version: int) -> None:
    """Leave only the name of a file that `stored` has no digest of: one that a rule writes, or any in version 1."""
    digests, parameters = rule.pop("files_sha256", {}), rule["parameters"]
    rule["files_sha256"] = {key: digest for key, digest in digests.items() if key in stored.files_sha256}
    files = {key.partition(".")[0] for key in today.files_sha256.keys() - stored.files_sha256.keys()}
    for name, value in today.parameters.items():
        if name not in files and not (rules_version == 1 and "./" in str(value)):
            continue
        if name not in stored.parameters:  # Version 1 did not declare a default that is a Path.
            parameters.pop(name, None)
        elif isinstance(given := parameters.get(name), str | list):
            parameters[name] = [PurePath(str(path)).name for path in ([given] if isinstance(given, str) else given)]
