"""Compares the task that a ledger holds with the one that its scenario gives today."""

from pathlib import PurePath
from typing import Any

from fedwitness.chaincode.records import Rule, Task


def changed_terms(stored: Task, today: Task, weighting: str) -> list[str]:
    """The names of the terms that differ. What the stored task's release did not declare is not compared.

    `weighting` is the scenario's own word for it.
    """

    def comparable(task: Task) -> dict[str, Any]:
        terms = task.terms
        terms.pop("rules_version", None)
        if (stored.rules_version, stored.weighting, weighting) == (1, "samples", "auto"):
            del terms["weighting"]  # That was the default then, under every rule.
        terms["model"]["tensors"] = [tensor.layout for tensor in task.model.tensors]
        for name in "input_shape", "encoding":
            if not getattr(stored.model, name):
                terms["model"].pop(name, None)
        if stored.rules_version == 1 and stored.model.encoding and (encoding := terms["model"].get("encoding")):
            # The first release cut long names short, and made no remarks on spelling after the classes.
            encoding["meaning"] = [name[:140] for name in encoding["meaning"][: len(stored.model.encoding.meaning)]]
        rules = (terms["cohort_rule"], terms["aggregator"], *terms["defenses"])
        for rule, then, now in zip(rules, _rules(stored), _rules(today), strict=False):
            _drop_unpinned(rule, then, now, stored.rules_version)
        return terms

    then, now = comparable(stored), comparable(today)
    return [name for name in then if now[name] != then[name]]


def _rules(task: Task) -> tuple[Rule, ...]:
    return task.cohort_rule, task.aggregator, *task.defenses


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
