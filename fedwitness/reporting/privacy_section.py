"""The parts of a run's report on privacy: the attacks on it, and the ε that an evidence folder declares."""

from dataclasses import dataclass

from ..evidence_folder.declared_privacy import declared_privacy, describe_privacy
from ..runs.folder import RunFolder
from ..runs.privacy_results import AttackResult, Examples, PrivacyResults
from ..runs.results import Summary, format_number
from ..runs.timeline import Timeline


@dataclass(frozen=True)
class ShownAttack:
    """An attack's result as text. In `rows`, each recovered cell comes with whether it reads as the real one does."""

    result: AttackResult
    value: str
    control: str
    examples: Examples | None
    rows: list[tuple[list[tuple[str, bool]], list[str]]]


@dataclass(frozen=True)
class ShownBudget:
    """The declared ε as text. Each row has a client, its ε, its rounds, its noise, its sample rate and its steps."""

    epsilon: str
    sentences: list[str]
    covers: str | None
    rows: list[list[str]]


def budget_section(timeline: Timeline) -> ShownBudget | None:
    """Return the ε that the ledger's records declare, or None if the task adds no privacy noise."""
    privacy = declared_privacy(list(timeline.tasks.values()), (entry.record for entry in timeline.entries))
    if not privacy:
        return None
    sentences = describe_privacy(privacy)
    if timeline.task.task_id not in timeline.finished:
        sentences.append("The task is not finished on this ledger, so more may have been spent since.")
    keys = "releases", "noise_multiplier", "sample_rate", "steps"
    rows = [
        [client, format_number(spent["epsilon"]), *(_cell(spent[key]) if key in spent else "-" for key in keys)]
        for client, spent in privacy.get("clients", {}).items()
    ]
    return ShownBudget(format_number(privacy["epsilon"]), sentences, privacy.get("covers"), rows)


def privacy_section(folder: RunFolder, summary: Summary | None, with_examples: bool) -> list[ShownAttack]:
    """Return the attacks of the summary. They have examples only if the folder's private/ can be read."""
    if not (summary and summary.privacy_attacks):
        return []
    stored = PrivacyResults.read(folder) if with_examples else None
    return [_shown(result, stored.examples.get(result.index) if stored else None) for result in summary.privacy_attacks]


def _shown(result: AttackResult, examples: Examples | None) -> ShownAttack:
    rows = []
    for recovered, real in examples.rows if examples else ():
        cells = [(_cell(guess), _cell(value)) for guess, value in zip(recovered, real, strict=False)]
        rows.append(([(guess, guess == value) for guess, value in cells], [value for _, value in cells]))
    return ShownAttack(result, format_number(result.value), format_number(result.control), examples, rows)


def _cell(value: float) -> str:
    return f"{value + 0.0:.7g}"
