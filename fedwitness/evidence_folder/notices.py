"""Says what the sender of an evidence folder should know before handing it over."""

from collections.abc import Iterator, Sequence

from fedwitness.chaincode import records

from ..runs.evidence_manifest import ListedFile
from ..runs.results import first_few
from .selection import Selection


def notices(
    selection: Selection,
    held: Sequence[ListedFile],
    missing: Sequence[ListedFile],
    *,
    with_local_models: bool,
    source_has_files: bool,
) -> Iterator[str]:
    """Yield a few sentences on what the folder reveals, what it lacks, and what else the auditor needs."""
    tasks, held_kinds = list(selection.tasks.values()), {file.kind for file in held}
    if held_kinds & {"local-model", "client-payload", "single-client-model"}:
        yield "It holds the clients' own models, from which their training data can be recovered."
    yield from _single_clients(selection, with_local_models)
    if rounds := selection.rounds_with_further_sums:
        yield (
            "Some sums show more than the global models do: the mean of one group, or of a round that was skipped. "
            f"They are those of {first_few([f'round {number}' for number in rounds])}."
        )
    yield from _revealing_sums(selection)
    if "server-model" in held_kinds:
        yield "It holds models that the server trained on its own samples, which they can reveal."
    if not (with_local_models or all(task.secure for task in tasks)):
        yield (
            "The task has no secure aggregation, so its averages cannot be recomputed without the clients' models, "
            "and an audit will say `incomplete`. --with-local-models adds them, but they can reveal the clients' data."
        )
    else:
        yield from _what_a_replay_needs(tasks)
    if missing:
        yield _missing(missing, tasks, source_has_files)


def _single_clients(selection: Selection, with_local_models: bool) -> Iterator[str]:
    if files := [file for file in selection.files.values() if file.kind == "single-client-model"]:
        which = [f"round {file.round_id} ({first_few(records.in_node_order(file.clients))})" for file in files]
        fate = "They are held." if with_local_models else "They are left out."
        what = "These global models are, or give away, what one client signed as its own model"
        yield f"{what}: {first_few(which)}. {fate}"


def _revealing_sums(selection: Selection) -> Iterator[str]:
    # The fewer clients differ, the more the difference tells of each, so those come first.
    if changes := sorted(selection.changed_sums, key=lambda change: len(change[2])):
        which = [f"rounds {a} and {b} ({first_few(records.in_node_order(clients), 3)})" for a, b, clients in changes]
        yield f"Sums whose clients differ can give away an update by subtraction: {first_few(which, 3)}."
    if dominated := selection.dominated_sums:
        which = [f"{client} ({_rounds(dominated[client])})" for client in records.in_node_order(dominated)]
        yield f"A sum is nearly the update of a client that has over nine tenths of its weight: {first_few(which, 3)}."


def _rounds(numbers: list[int]) -> str:
    return f"round{'s' * (len(numbers) > 1)} {first_few(list(map(str, numbers)))}"


def _what_a_replay_needs(tasks: list[records.Task]) -> Iterator[str]:
    declared = (
        rule
        for task in tasks
        for rule in (
            task.cohort_rule,
            task.aggregator,
            *task.defenses,
            task.algorithm,
            task.server_optimizer,
            task.schedule,
        )
    )
    if own := list(dict.fromkeys(rule.name for rule in declared if rule and rule.source_sha256)):
        yield f"It holds no code. To replay {first_few(own)}, the auditor needs your files, for --rule."
    if any(task.secret_sha256 for task in tasks):
        yield (
            "It does not hold the server's noise.secret, without which an audit says `incomplete`. "
            "Whoever has that secret can remove the privacy noise from every global model. "
            "The clients' own models have none of that noise."
        )


def _missing(missing: Sequence[ListedFile], tasks: list[records.Task], source_has_files: bool) -> str:
    lack = f"The source lacks {len(missing)} of the files that belong in it."
    if not source_has_files:
        return f"{lack} A gateway has only the ledger: name the server's folder as RUN, and this one with --ledger."
    if (kept := tasks[-1].keep_models) != "all":
        return f"{lack} The task keeps only the models of its last {kept} rounds."
    return lack
