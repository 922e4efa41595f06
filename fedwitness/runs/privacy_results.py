"""The results of a run's attacks on privacy. The scores are in summary.json, and the real inputs in private/."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from ..errors import InputError
from .folder import RunFolder, write_json


class AttackResult(BaseModel):
    """An entry of `privacy_attacks` in summary.json."""

    #: Its place in the scenario's `attacks`.
    index: int
    name: str
    observer: str
    #: The column of a sweep's results.csv that holds `value`. That of `control` ends in `_control`.
    column: str
    value: float | None
    control: float | None
    value_is: str
    control_is: str
    detail: str


class Examples(BaseModel):
    """Pairs of a recovered and a real input: PNG files in base64, or rows in the data's own units."""

    images: list[tuple[str, str]] = []
    columns: list[str] = []
    rows: list[tuple[list[float], list[float]]] = []
    columns_left_out: int = 0


class PrivacyResults(BaseModel):
    """private/privacy-attacks.json. `examples` are by the attack's index."""

    format: Literal[1] = 1
    attacks: list[AttackResult]
    examples: dict[int, Examples]

    @staticmethod
    def path(folder: RunFolder) -> Path:
        return folder.private / "privacy-attacks.json"

    @classmethod
    def read(cls, folder: RunFolder) -> "PrivacyResults | None":
        """Return the results, or None if the folder has none that this user may read."""
        try:
            return cls.model_validate_json(cls.path(folder).read_bytes())
        except (FileNotFoundError, PermissionError):
            return None
        except ValidationError as error:
            raise InputError(f"{cls.path(folder)} is not as the run wrote it: {error.errors()[0]['msg']}") from None

    def write(self, folder: RunFolder) -> None:
        write_json(self.path(folder), self.model_dump(mode="json"), durable=True)


def privacy_columns(summary: dict[str, Any]) -> dict[str, float | None]:
    """Return each attack's value and control in a summary.json, by column."""
    return {
        attack["column"] + ending: attack[key]
        for attack in summary.get("privacy_attacks", ())
        for key, ending in (("value", ""), ("control", "_control"))
    }
