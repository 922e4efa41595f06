"""The cheats that `secure_task.py` can play. Each table gives the proof that a cheat must bring, if any is certain.

A function returns None where its cheat does not apply.
"""

from itertools import chain, pairwise
from typing import get_args
from unittest.mock import patch

import numpy as np

from fedwitness.chaincode import records
from fedwitness.fl_nodes.algorithms.secure import client as client_side
from fedwitness.fl_nodes.algorithms.secure.escrow import split
from fedwitness.fl_nodes.algorithms.secure.steps import keys_digest, last_step, replies_of
from fedwitness.fl_nodes.algorithms.secure.tags import add_tags, challenge, tag_of
from fedwitness.fl_nodes.history import PhaseStep

#: The server signs the false sum's own tag or, with "+tag", that of the true sum.
FALSE_SUMS = tuple(act + tag for act in ("alter", "omit", "double") for tag in ("", "+tag"))
OF_THE_SERVER = dict.fromkeys((*FALSE_SUMS, "overflow"), "wrong-sum") | {
    "shrink": "wrong-quorum",
    "mix": "wrong-roster",
    "leave-out": None,
    "take-unfit": "wrong-inclusion",
    "blame": "false-exclusion",
    "slander": "false-exclusion",
    "hasty": "unconfirmed-sum",
    "retry": "abandoned-sum",
    "give-up": "abandoned-sum",
    "ask-nobody": "abandoned-sum",
    "ask-outsider": "wrong-recovery",
    "false-seed": "wrong-aggregate",
    "babble": None,
    "fork": None,
}
AT_THE_CLOSE = {
    "other-model": "wrong-aggregate",
    "other-figures": "wrong-figures",
    "count-dropped": "wrong-inclusion",
    "drop-counted": "false-exclusion",
    "babble": None,
}
OF_CLIENTS = {
    "junk": None,
    "wrong-shape": "wrong-vector",
    "too-large": "wrong-vector",
    "false-tag": "wrong-tag",
    "cover": None,
    "false-sealed": None,
    "malformed": "wrong-confirmation",
    "false-escrow": None,
    "junk-escrow": None,
    "false-seed": "wrong-seed",
    "false-share": None,
    "no-share": None,
    "withdraw": None,
    "twin": None,
}
JUNK = "12" * 32
REASONS = [
    *chain(*map(get_args, (records.TransferFault, records.FileFault, records.MetadataFault, records.SumFault))),
    *("too-few-clients", "filtered:fedavg", "filtered:impossible-sum", "precondition:fedavg"),
]
_PHASES = ("roster", "sum", "unmask", "recover")
_COMMON = set(records.Request.model_fields) - {"phase"}


def by_client(task, act, reply, steps):
    client, changed = reply.node_id, lambda **changes: reply.model_copy(update=changes)
    match act, reply:
        case "withdraw", _:
            reason = task.rng.choice(["too-few", "bad-request", "unconfirmed", "too-coarse"])
            return records.Withdraw(**client_side.reply_fields(client, steps[-1]), reason=reason)
        case "twin", records.Masked() | records.Confirm() | records.Open():
            task.sign(changed(**{{"masked": "sha256", "confirm": "seed_sha256", "open": "seed"}[reply.phase]: JUNK}))
        case "junk", records.Masked():
            words = np.frombuffer(task.rng.randbytes(4 * task.layout.words), "<i4")
            vector = task.stores[client].save({"masked": words}).ref
            task.participants[client]._remember(vector=vector)
            return changed(**vector.model_dump())
        case "wrong-shape", records.Masked():
            return changed(**task.stores[client].save({"masked": np.zeros(1, "<i4")}).ref.model_dump())
        case "too-large", records.Masked():
            return changed(sha256=JUNK, size=task.layout.largest_vector + 1)
        case "false-tag", records.Confirm():
            return changed(tag=2 * JUNK)
        case "cover", records.Confirm():
            return changed(tag=_covering_tag(steps[-1]))
        case "false-sealed", records.Confirm() if reply.sealed:
            return changed(sealed=dict.fromkeys(reply.sealed, JUNK))
        case "malformed", records.Confirm():
            return changed(sealed=reply.sealed | {"nobody": JUNK})
        case "false-escrow", records.Confirm():
            with patch.object(client_side, "split", lambda seed, *terms: split(bytes.fromhex(JUNK), *terms)):
                return task.reply(client, steps)
        case "junk-escrow", records.Confirm():
            return changed(escrow={c: one.model_copy(update={"encrypted": JUNK}) for c, one in reply.escrow.items()})
        case "false-seed", records.Open():
            return changed(seed=JUNK)
        case "false-share" | "no-share", records.Shares():
            return changed(shares=dict.fromkeys(reply.shares if act == "false-share" else (), JUNK))
    return None


def _covering_tag(summed):
    """Return the tag that makes the confirmations so far add up to the sum's."""
    given = add_tags([128 * "0", *(confirm.tag for confirm in replies_of(summed, records.Confirm).values())])
    claimed, others = (np.frombuffer(bytes.fromhex(tag), "<u8") for tag in (summed.request.record.tag, given))
    return (claimed - others).tobytes().hex()


def by_server(task, act, due, steps):
    fields, floor = due.model_dump(include=_COMMON), task.schedule.floor
    last = steps[-1].request.record if steps else None

    def first(clients):
        return task.coordinator.first_request(due.group, records.in_node_order(set(clients)))

    def without(clients, why):
        if not last:
            staying = [c for c in due.clients if c not in clients]
            return fields | {"clients": staying, "inputs_sha256": keys_digest(staying, task.known.keys)}
        return task.coordinator.following(steps[-1], due.excluded | dict.fromkeys(clients, why))

    match act, due.phase:
        case _, "sum" if act in (*FALSE_SUMS, "overflow"):
            return _false_sum(task, act, fields, steps[-1])
        case "shrink", "roster" | "sum":
            return _request(task, due.phase, without(due.clients[floor - 1 :], "unreachable"), steps)
        case "mix", "roster" if not last and task.schedule.groups > 1:
            strangers = [c for c in task.known.keys if task.participants[c].group != due.group]
            return first([*due.clients, strangers[0]]) if strangers else None
        case "leave-out", "roster" if not last:
            return first(due.clients[1:])
        case "take-unfit", "roster" if not last:
            unfit = [c for c, key in task.known.keys.items() if key.record.num_samples < task.task.min_samples]
            return first([*due.clients, *unfit]) if unfit else None
        case "blame", "sum" | "unmask" if honest := [c for c in due.clients if c not in task.cheaters]:
            fields = without(honest[:1], "wrong-shape" if due.phase == "sum" else "bad-confirmation")
            return _request(task, "sum" if due.phase == "sum" else "roster", fields, steps)
        case "slander", "sum":
            return _request(task, "sum", without(due.clients[:1], "withdrew"), steps)
        case "hasty", "roster" if last and "dropped-out" in due.excluded.values():
            return records.UnmaskRequest(**task.coordinator.following(steps[-1], {}))
        case "retry", "unmask":
            return _request(task, "roster", fields, steps)
        case "give-up", _ if due.phase != "result" or due.seeds:
            return records.Result(**fields, seeds={})
        case "ask-nobody", "recover":
            return records.RecoverRequest(**fields, missing=[])
        case "ask-outsider", "recover":
            return records.RecoverRequest(**fields, missing=[*due.missing, "nobody"])
        case "false-seed", "result" if due.seeds:
            return due.model_copy(update={"seeds": due.seeds | {due.clients[0]: JUNK}})
        case "babble", _:
            return _babble(task, due, steps)
        case "fork", _:
            _fork(task, due.group)
    return None


def _false_sum(task, act, fields, roster):
    vectors, coordinator = (
        [replies_of(roster, records.Masked)[client] for client in fields["clients"]],
        task.coordinator,
    )
    chosen, true = task.rng.randrange(len(vectors)), coordinator.add_up(vectors)
    false, vector = true.copy(), coordinator.load_vector(vectors[chosen])
    match act.removesuffix("+tag"):
        case "alter":
            false[task.rng.randrange(len(false))] ^= np.uint64(1 << task.rng.randrange(32))
        case "overflow":  # Half of the projections do not see this bit.
            false[-1] ^= np.uint64(2**63)
        case "omit":
            false -= vector
        case "double":
            false += vector
    file = coordinator.save({"sum": false.view(np.int64)})
    seed = challenge(fields["previous_tx_id"], fields["clients"], fields["inputs_sha256"], file.sha256)
    return records.SumRequest(**fields, **file.model_dump(), tag=tag_of(true if "+tag" in act else false, seed))


def _request(task, phase, fields, steps):
    """Build a request of any kind, as well as what is at hand allows."""
    clients = fields["clients"]
    if phase == "roster":
        return records.RosterRequest(**fields, keys_sha256=keys_digest(clients, task.known.keys))
    if phase == "sum":
        offered = replies_of(steps[-1], records.Masked) if steps else {}
        total = task.coordinator.add_up([offered[c] for c in clients if c in offered and not task.fetch(offered[c])])
        file = task.coordinator.save({"sum": total.view(np.int64)})
        seed = challenge(fields["previous_tx_id"], clients, fields["inputs_sha256"], file.sha256)
        return records.SumRequest(**fields, **file.model_dump(), tag=tag_of(total, seed))
    if phase == "unmask":
        return records.UnmaskRequest(**fields)
    if phase == "recover":
        return records.RecoverRequest(**fields, missing=[*task.clients, "nobody"])
    return records.Result(**fields, seeds=dict.fromkeys(clients if task.rng.random() < 0.6 else (), JUNK))


def _some(rng, clients):
    share = rng.choice([1, 1, 1, 0.7, 0.4])
    return [client for client in clients if rng.random() < share]


def _babble(task, due, steps):
    """Return a random request that keeps the contract's order and accounts, and no other rule."""
    rng, last = task.rng, steps[-1].request.record if steps else None
    kinds = [kind for kind in records.Request.__subclasses__() if (last and last.phase) in kind.follows]
    phase = rng.choice(kinds).model_fields["phase"].default
    if not last:
        clients = _some(rng, task.known.keys)
        fields = task.coordinator.first_request(due.group, clients).model_dump(include=_COMMON)
        return _request(task, phase, fields, steps)
    is_settled = phase == "unmask" or last.phase in ("unmask", "recover")
    staying = last.clients if is_settled else _some(rng, last.clients)
    read = PhaseStep(steps[-1].request, {client: steps[-1].replies[client] for client in _some(rng, steps[-1].replies)})
    excluded = {client: rng.choice([*REASONS, "absent"]) for client in last.clients if client not in staying}
    return _request(task, phase, task.coordinator.following(read, excluded), steps)


def _fork(task, group):
    """Show the clients other steps than the ledger's. No contract sees these, so they need keep no order."""
    rng, steps, style = task.rng, task.round.steps.get(group, []), task.rng.choice(["again", "apart", "random"])
    clients = steps[-1].request.record.clients if steps else []
    if style == "again" and clients:  # The same sum without one client, even after an opening.
        left_out = rng.choice(clients)
        for phase in _PHASES:
            steps = _extend(task, group, steps, phase, [client for client in clients if client != left_out])
    elif style == "apart" and clients:  # Each client is told that it is in another sum.
        roster = steps[: 1 + steps.index(last_step(steps, records.RosterRequest))]
        for client in clients:
            others = [other for other in clients if other != client]
            told = [client, *rng.sample(others, min(len(others), task.schedule.floor - 1))]
            steps = roster
            for phase in _PHASES[1:]:
                steps = _extend(task, group, steps, phase, records.in_node_order(told), asked=[client])
    else:
        steps = _wander(task, group)
    task.forks.append(steps)


def _wander(task, group):
    """Go on at random, from any step of the ledger or of an earlier fork."""
    rng, following = task.rng, dict(pairwise(_PHASES))
    known = [task.round.steps.get(group, []), *(fork for fork in task.forks if _is_of(fork, task.round.number, group))]
    steps = (line := rng.choice(known))[: rng.randint(0, len(line))]
    for _ in range(rng.randint(1, 5)):
        last = steps[-1].request.record if steps else None
        phase = following.get(last and last.phase, "roster") if rng.random() < 0.9 else rng.choice(_PHASES)
        if phase == "roster" or not last:
            clients = _some(
                rng, [c for c in task.known.keys if task.participants[c].group == group or rng.random() < 0.05]
            )
        else:
            clients = _some(rng, last.clients) if phase == "sum" else last.clients
        previous = rng.choice(steps) if steps and rng.random() < 0.1 else None
        steps = _extend(task, group, steps, phase, clients, _some(rng, clients), previous)
    return steps


def _extend(task, group, steps, phase, clients, asked=None, previous=None):
    """Add a step off the ledger, and gather the replies. A cheating client confirms whatever helps."""
    fields = task.coordinator.first_request(group, clients).model_dump(include=_COMMON)
    if steps:
        gone = dict.fromkeys((c for c in steps[-1].request.record.clients if c not in clients), "unreachable")
        fields = task.coordinator.following(steps[-1], gone)
        fields |= {"clients": clients, "previous_tx_id": (previous or steps[-1]).request.tx_id}
    steps = [*steps, step := PhaseStep(task.sign(_request(task, phase, fields, steps)))]
    for client in sorted(clients if asked is None else asked, key=task.cheaters.__contains__):
        reply = task.reply(client, steps)
        if client in task.cheaters and phase == "sum":
            empty = {"seed_sha256": JUNK, "sealed": {}, "escrow": {}, "tag": _covering_tag(step)}
            reply = records.Confirm(**client_side.reply_fields(client, step), **empty)
        step.replies[client] = task.sign(reply)
    return steps


def _is_of(fork, round_id, group):
    return (fork[0].request.record.round_id, fork[0].request.record.group) == (round_id, group)


def at_the_close(task, act, fields):
    """Return changes to the record that closes a round."""
    included, excluded = fields["included"], fields["excluded"]
    dropped = [client for client, why in excluded.items() if why in get_args(records.SumFault)]

    def with_reasons(reasons):
        reasons = {client: why for client, why in (excluded | reasons).items() if why}
        return {"included": [c for c in task.opening["cohort"] if c not in reasons], "excluded": reasons}

    match act:
        case "other-model":
            weights = task.weights[fields["sha256"]]
            return task.store("server", weights | {"w": weights["w"] + np.float32(0.001)})
        case "other-figures":
            return {"training_loss": (fields["training_loss"] or 0) + 0.001}
        case "count-dropped" if dropped:
            return with_reasons({dropped[0]: None})
        case "drop-counted" if included:
            return with_reasons({included[0]: "dropped-out"})
        case "babble":
            offering = [c for c in task.known.keys if excluded.get(c) != "absent"]
            reasons = {client: task.rng.choice([*REASONS, *[None] * 10]) for client in _some(task.rng, offering)}
            return with_reasons(reasons) | {"skipped": task.rng.choice([None, "by-rule", "too-few-clients"])}
    return None
