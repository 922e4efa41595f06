"""Reads stored state of format 1: a list of parts with no names, which held objects of the built-in plug-ins."""

from collections.abc import Sequence
from typing import Any

from ..parts import Parts


class _Object:
    """Takes the attributes of an object of a class that has since changed."""

    def plain(self) -> Any:
        return _plain(vars(self))


class _Ranking(_Object):
    def plain(self) -> Any:
        return {client: (vars(self)["_sums"][client], count) for client, count in vars(self)["_counts"].items()}


class _Listener(_Object):
    def plain(self) -> Any:
        return vars(self)["_heard"]


STAND_INS = {
    ("fedwitness.fl_nodes.defenses.upsample", "Ranking"): _Ranking,
    ("fedwitness.fl_nodes.defenses.upsample", "Upsample"): _Object,
    ("fedwitness.attacks.traffic.nlafl", "_Watch"): _Object,
    ("fedwitness.attacks.traffic.reading", "Listener"): _Listener,
}


def from_format_1(stored: list[dict[Any, Any]], names: Sequence[str]) -> Parts:
    """Name the parts by their order. Those that came later are listed last, and were empty."""
    parts = {name: _plain(part) for name, part in zip(names[: len(stored)], stored, strict=True)}
    if scout := parts.get("observed"):
        parts["observed"] = {
            "upsample": {key: scout[f"_{key}"] for key in ("ranking", "loss", "rounds", "unreachable")}
        }
    return parts


def _plain(part: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value.plain() if isinstance(value, _Object) else value for key, value in part.items()}
