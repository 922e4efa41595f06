"""Compares the task that a ledger holds with the one that its scenario gives today."""

from typing import Any

from fedwitness.chaincode.records import Task


def changed_terms(stored: Task, today: Task) -> list[str]:
    """The names of the terms that differ. What the stored task's release did not declare is not compared."""

    def comparable(task: Task) -> dict[str, Any]:
        terms = task.terms
        del terms["rules_version"]
        terms["model"]["tensors"] = [tensor.layout for tensor in task.model.tensors]
        for name in "input_shape", "encoding":
            if not getattr(stored.model, name):
                terms["model"].pop(name, None)
        if stored.rules_version == 1:
            rules = (terms["cohort_rule"], terms["aggregator"], *terms["defenses"])
            for rule, own in zip(rules, (today.cohort_rule, today.aggregator, *today.defenses), strict=False):
                rule.pop("files_sha256", None)
                for name in own.files_sha256:  # Version 1 declared a file's path as it was typed.
                    rule["parameters"].pop(name, None)
        return terms

    then, now = comparable(stored), comparable(today)
    return [name for name in then if now[name] != then[name]]
