"""The part of a run's report on its attacks on privacy."""

from dataclasses import dataclass

from ..runs.folder import RunFolder
from ..runs.privacy_results import AttackResult, Examples, PrivacyResults
from ..runs.results import Summary, format_number


@dataclass(frozen=True)
class ShownAttack:
    """An attack's result as text. In `rows`, each recovered cell comes with whether it reads as the real one does."""

    result: AttackResult
    value: str
    control: str
    examples: Examples | None
    rows: list[tuple[list[tuple[str, bool]], list[str]]]


def privacy_section(folder: RunFolder, summary: Summary | None) -> list[ShownAttack]:
    """Return the attacks of the summary. They have examples only if the folder's private/ can be read."""
    if not (summary and summary.privacy_attacks):
        return []
    stored = PrivacyResults.read(folder)
    return [_shown(result, stored.examples.get(result.index) if stored else None) for result in summary.privacy_attacks]


def _shown(result: AttackResult, examples: Examples | None) -> ShownAttack:
    rows = []
    for recovered, real in examples.rows if examples else ():
        cells = [(_cell(guess), _cell(value)) for guess, value in zip(recovered, real, strict=False)]
        rows.append(([(guess, guess == value) for guess, value in cells], [value for _, value in cells]))
    return ShownAttack(result, format_number(result.value), format_number(result.control), examples, rows)


def _cell(value: float) -> str:
    return f"{value + 0.0:.7g}"
