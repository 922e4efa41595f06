"""Keeps each client's `Context.state` in the run's folder, where every process and a resumed run find it."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

from fedwitness.fl_nodes.nodes.state import StateFolder, StateStore

Phase = Literal["train", "evaluate"]


@contextmanager
def kept_state(
    folder: StateFolder | None, node_id: str, round_id: int, phase: Phase, empty: Callable[[], Any]
) -> Iterator[dict[str, Any]]:
    """Yield {"state": the client's state before this phase}, and store what the block leaves there.

    A phase reads only what earlier phases stored, so it can run again after a crash.
    """
    step, before = (
        2 * round_id + (phase == "evaluate"),
        {"train": round_id + (phase == "evaluate"), "evaluate": round_id},
    )
    stored = [folder.read(f"{node_id}+{name}", until) for name, until in before.items()] if folder else []
    last = max((parts["context"] for parts in stored if parts), key=lambda part: part["step"], default=None)
    held = {"state": last["state"] if last else empty()}
    unchanged = pickle.dumps(held)
    yield held
    if pickle.dumps(held) != unchanged:
        StateStore(folder, f"{node_id}+{phase}", {"context": held | {"step": step}}).keep(round_id)
