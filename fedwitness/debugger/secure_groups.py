"""Keeps the debugger to whole groups in a secure run."""

from fedwitness.fl_nodes.history import Round

from ..errors import InputError
from ..runs.secure_rounds import group_rounds
from ..runs.timeline import Timeline

NO_RESTART = (
    "a run under secure aggregation cannot be restarted. Summing the same updates again, with a client removed or just "
    "dropping out, gives two sums whose difference is that client's update. Start a new run, with `start_from` to keep "
    "a model and `clients.decline` to leave a client out."
)
NO_REPAIR = (
    "Under secure aggregation, `remove accused` and `evaluate` can try a round without those groups, but the run "
    "cannot be restarted. Start a new one, with `clients.decline` to leave their members out, and no `start_from`."
)


def open_groups(timeline: Timeline, one: Round) -> dict[str, list[str]]:
    """Return the clients of each sum that the round opened, by the name of its group."""
    return {group.group: group.summed for group in group_rounds(timeline.task, one) if group.summed}


def require_whole(groups: dict[str, list[str]], clients: set[str]) -> None:
    """Raise `InputError` if `clients` are only a part of one of the groups."""
    for name, members in groups.items():
        if 0 < len(clients.intersection(members)) < len(members):
            advice = f"Name whole groups, such as {name}." if len(groups) > 1 else "There is no other group to compare."
            raise InputError(
                f"secure aggregation keeps only the sum of {name}, so its clients cannot be taken apart: "
                f"two sums would give away their difference. {advice}"
            )
