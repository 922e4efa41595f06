"""The named dictionaries in which plug-ins keep state. Apart from `nodes.state`, since the audit may not unpickle."""

import copy
from collections.abc import Mapping
from typing import Any

Part = dict[Any, Any]
Parts = dict[str, Part]


def is_built_in(plug_in: object) -> bool:
    """Whether it is one of ours. Those are frozen settings, and keep all their state in `context.state`."""
    return _is_frozen(plug_in) and type(plug_in).__module__.startswith(("fedwitness.fl_nodes.", "fedwitness.attacks."))


def is_immutable(plug_in: object) -> bool:
    """Whether it can keep nothing in its attributes: it is a frozen dataclass, and holds no list, array or the like."""
    try:
        hash(tuple(getattr(plug_in, "__dict__", {}).values()))
    except TypeError:
        return False
    return _is_frozen(plug_in)


def _is_frozen(plug_in: object) -> bool:
    return bool(getattr(getattr(plug_in, "__dataclass_params__", None), "frozen", False))


def attributes_of(plug_in: object) -> Part:
    """Return the attributes of a user's plug-in, which may hold state too. A built-in one has none to keep."""
    return {} if is_built_in(plug_in) else getattr(plug_in, "__dict__", {})


def has_state(plug_in: Any) -> bool:
    """Whether it may carry something from one round to the next."""
    return not is_built_in(plug_in) or bool(getattr(plug_in, "remembers", False))


def put_back(parts: Parts, earlier: Mapping[str, Part]) -> None:
    """Restore the parts in place, since the plug-ins hold on to them. One that `earlier` lacks was empty."""
    for name, part in parts.items():
        part.clear()
        part.update(earlier.get(name, {}))


class CannotRewind(Exception):
    """A step must run again, but its plug-in keeps something that `copy.deepcopy` cannot put back."""


class Rewind:
    """Lets a step that opens a round run again, as it must when the members change, with no trace of its first run."""

    def __init__(self, plug_in: object, parts: Parts) -> None:
        self._plug_in = plug_in
        self._parts = parts
        self._round_id = 0
        self._before: Parts | None = None

    def to_start_of(self, round_id: int) -> None:
        if round_id == self._round_id:
            if self._before is None:
                raise CannotRewind
            put_back(self._parts, self._before)
        self._round_id = round_id
        try:
            self._before = copy.deepcopy(self._parts, {id(self._plug_in): self._plug_in})
        except Exception:  # A generator, say. Only a second run needs the copy.
            self._before = None
