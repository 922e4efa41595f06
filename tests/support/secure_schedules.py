"""Draws random schedules for `secure_task.py`, and judges what came of one, apart from the code under test."""

import hashlib
import random
from collections import Counter, defaultdict
from itertools import combinations

import numpy as np

import fedwitness
from fedwitness.chaincode import records
from fedwitness.disclosure.masks import check_masks, mask_secrets
from fedwitness.fl_nodes.algorithms.secure.sums import open_sums
from tests.support import secure_cheats as cheats
from tests.support.history import rewrite
from tests.support.secure_task import Schedule, play_schedule

_MISHAPS = {
    "key": ["silent", "late", "decline", "few-samples"],
    "roster": ["silent", "late", "restart", "retrain", "lost"],
    **{phase: ["silent", "late", "restart", "retrain"] for phase in ("sum", "unmask", "recover")},
}
_CLIENT_CHEATS = {
    "key": ["twin"],
    "roster": ["junk", "wrong-shape", "too-large", "withdraw", "twin"],
    "sum": ["false-tag", "cover", "false-sealed", "malformed", "false-escrow", "junk-escrow", "withdraw", "twin"],
    "unmask": ["false-seed", "silent", "withdraw", "twin"],
    "recover": ["false-share", "no-share", "withdraw"],
}
_ANYWHERE = ["give-up", "babble", "babble", "fork", "fork", "fork", "vanish"]
_SERVER_CHEATS = {
    "roster": ["shrink", "mix", "leave-out", "take-unfit", "hasty", *_ANYWHERE],
    "sum": [*cheats.FALSE_SUMS, *cheats.FALSE_SUMS, "overflow", "shrink", "blame", "slander", *_ANYWHERE],
    "unmask": ["blame", "retry", *_ANYWHERE],
    "recover": ["ask-nobody", *_ANYWHERE],
    "result": ["false-seed", *_ANYWHERE],
    "close": [*cheats.AT_THE_CLOSE, "vanish"],
}


def random_schedule(seed):
    rng = random.Random(seed)
    floor, groups = rng.choice([2, 2, 3]), rng.choice([1, 1, 1, 2])
    clients = groups * floor + rng.randint(0, 3)
    acts, mishaps, style = defaultdict(list), rng.choice([0, 0.1, 0.25]), rng.random()

    def add(node, choices, chance):
        for phase, names in choices.items():
            acts[f"{node} {phase}"] = [rng.choice(names) if rng.random() < chance else None for _ in range(3)]

    for n in range(clients):
        add(f"client-{n}", _MISHAPS, mishaps)
    for n in rng.sample(range(clients), rng.choice([0, 0, 1, 1, 2])):
        add(f"client-{n}", _CLIENT_CHEATS, 0.4)
    if style < 0.4:
        add("server", dict.fromkeys(_SERVER_CHEATS, ("restart",)), 0.4)
    elif style < 0.85:
        add("server", _SERVER_CHEATS, 0.4)
    else:
        add("server", dict.fromkeys(_SERVER_CHEATS, ("fork",)), 0.8)
    task = {"weighting": rng.choice(["samples", "equal"]), "min_clients": rng.choice([1, 1, 1, floor + 1])}
    return Schedule(dict(acts), clients, floor, groups, rng.randint(1, 3), rng.choice([1, 1, 1, 2]), seed, task)


def check_schedule(folder, consortium, seed):
    """Play a random schedule, and assert all that must hold. Returns a count of what it came across."""
    task = play_schedule(folder / "run", consortium, random_schedule(seed))
    seen, rng = Counter(f"{node.partition('-')[0]} {act}" for _, node, act in task.cheats), task.rng
    for round in task.rounds:
        assert not small_sums(task, round.number)
        seen += check_disclosures(task, round)
        seen["exact sums"] += check_means(task, round)
    is_tampered, is_evidence = rng.random() < 0.25, rng.random() < 0.3
    if is_tampered:
        rewrite(task.folder, consortium.gateway, lambda envelopes: tamper(task, envelopes))
    elif is_evidence:
        fedwitness.evidence(task.folder, folder / "evidence")
    report = fedwitness.audit(folder / "evidence" if is_evidence and not is_tampered else task.folder)

    proofs = {(f.round_id, f.node_id, f.code) for f in report.findings if f.kind == "proof"}
    assert {node for _, node, _ in proofs} <= task.cheaters | ({None} if is_tampered else set())
    assert "audit-failed" not in {finding.code for finding in report.unchecked}
    if not is_tampered:
        assert certain_proofs(task, is_evidence) <= proofs
        assert task.cheaters or report.verdict == "valid"
        assert any(map(any, task.schedule.acts.values())) or not report.findings
    seen.update({"tampered": is_tampered, "forks": len(task.forks), report.verdict: 1})
    return seen + Counter(finding.code for finding in (*report.findings, *report.unchecked))


def check_disclosures(task, round):
    """Have each client open its masks. An honest one's vectors all match, whatever the others did."""
    seen = Counter()
    for client in task.clients:
        secret = mask_secrets(task.folder / "private", task.task_tx_id, client, None).get(round.number)
        checks = check_masks(task.task, round, client, secret, task.masked_updates.get((round.number, client)))
        acts = {act for round_id, node, act in task.cheats if (round_id, node) == (round.number, client)}
        assert acts or all(check.matches for check in checks)
        if acts & {"junk", "false-tag", "false-sealed"}:
            assert False in {check.matches for check in checks}
        seen.update(f"masks match: {check.matches}" for check in checks)
    return seen


def certain_proofs(task, is_evidence):
    due, covered = set(), {round_id for round_id, _, act in task.cheats if act == "cover"}
    for round_id, node, act in task.cheats:
        code = (cheats.OF_THE_SERVER | cheats.AT_THE_CLOSE if node == "server" else cheats.OF_CLIENTS)[act]
        if is_evidence and round_id in covered and code in ("wrong-sum", "wrong-tag"):
            continue  # The tags add up, so the evidence holds no vector.
        is_alone = sum(cheat[:2] == (round_id, "server") for cheat in task.cheats) == 1
        # One false step of the server can make its next one true.
        if code and (node != "server" or is_alone or code == "wrong-sum"):
            due.add((round_id, node, code))
    return due


def tamper(task, envelopes):
    """The operator hides or moves a record, swaps one for another that its node signed, or puts in a fork."""
    rng, place = task.rng, task.rng.randrange(len(envelopes))

    def slot(envelope):
        return envelope["method"], *map(envelope["fields"].get, ("round_id", "group", "step", "node_id"))

    if task.forks and rng.random() < 0.7:
        fork = [
            task.envelopes[s.tx_id] for step in rng.choice(task.forks) for s in (step.request, *step.replies.values())
        ]
        replaced = [n for n, envelope in enumerate(envelopes) if slot(envelope)[:3] == slot(fork[0])[:3]]
        return envelopes[: min(replaced, default=len(envelopes))] + fork
    slots = {slot(envelope): n for n, envelope in enumerate(envelopes)}
    unused = [
        e for e in task.envelopes.values() if slot(e) in slots and e["fields"] != envelopes[slots[slot(e)]]["fields"]
    ]
    if unused and rng.random() < 0.7:
        other = rng.choice(unused)
        envelopes[slots[slot(other)]] = other
        return envelopes
    taken = envelopes.pop(place)
    if rng.random() < 0.3:
        envelopes.insert(rng.randint(0, len(envelopes)), taken)
    return envelopes


def check_means(task, round):
    """Compare each sum that nobody spoilt with the mean of the plain updates, rounded as the protocol says."""
    spoilers = {node for _, node, act in task.cheats if act in ("junk", "false-sealed", "cover")}
    if not round.closing_record or "server" in task.cheaters:
        return 0
    base, closing = task.weights[round.global_record.record.sha256], round.closing_record.record
    sums = [one for one in open_sums(task.task, round, task.stores["server"].load) if spoilers.isdisjoint(one.clients)]
    weight = {c: key.record.num_samples if task.task.weighting == "samples" else 1 for c, key in round.keys.items()}
    for one in sums:
        of_roster = sum(weight[client] for client in (*one.clients, *one.request.excluded))
        updates = {c: task.masked_updates[round.number, c].update.astype(np.float64) for c in one.clients}
        total = sum(np.rint(update * (weight[c] / of_roster * 2**30 / 8)) for c, update in updates.items())
        assert np.array_equal(one.update(), total * (8 / 2**30 * (of_roster / sum(map(weight.get, one.clients)))))
        assert all(closing.excluded.get(client) in (None, "too-few-clients") for client in one.clients)
    if not closing.included:
        assert closing.sha256 == round.global_record.record.sha256
    elif spoilers.isdisjoint(closing.included):
        updates = [task.masked_updates[round.number, client].update for client in closing.included]
        mean = np.average(updates, axis=0, weights=[weight[client] for client in closing.included])
        assert np.allclose(task.weights[closing.sha256]["w"].ravel(), base["w"].ravel() + mean, rtol=1e-6, atol=1e-6)
    return len(sums)


def small_sums(task, round_id):
    """Return the sets of too few honest clients whose updates give a sum that the cheaters could work out.

    Each masked vector is a linear equation in an update and some masks. The cheaters know every seed that an honest
    client gave out anywhere, or that shares and sealed seeds lead to, and all that their own clients know.
    """
    signed = [one for one in task.signed if one.record.round_id == round_id]
    requests = {one.tx_id: one.record for one in signed if isinstance(one.record, records.Request)}
    given = [one.record for one in signed if one.record.node_id not in {"server", *task.cheaters}]
    secrets = [reply.seed for reply in given if isinstance(reply, records.Open)]
    secrets += [share for reply in given if isinstance(reply, records.Shares) for share in reply.shares.values()]
    digests, floor = {hashlib.sha256(bytes.fromhex(secret)).hexdigest() for secret in secrets}, task.schedule.floor
    confirms = [(c, requests[c.request_tx_id].previous_tx_id) for c in given if isinstance(c, records.Confirm)]
    known = set()
    for confirm, roster in confirms:
        shares = sum(guardian in task.cheaters or one.sha256 in digests for guardian, one in confirm.escrow.items())
        if confirm.seed_sha256 in digests or shares >= floor:
            known.add((roster, confirm.node_id))
    known |= {(r, *sorted((c.node_id, other))) for c, r in confirms if (r, c.node_id) in known for other in c.sealed}

    equations = []
    for masked in (reply for reply in given if isinstance(reply, records.Masked)):
        me, roster = masked.node_id, masked.request_tx_id
        others = [client for client in requests[roster].clients if client not in {me, *task.cheaters}]
        terms = {me: 1, (roster, me): 1} | {(roster, *sorted((me, c))): 1 if me < c else -1 for c in others}
        equations.append({name: sign for name, sign in terms.items() if name not in known})

    def rank(without=()):
        names = list(dict.fromkeys(name for equation in equations for name in equation if name not in without))
        return np.linalg.matrix_rank([[e.get(name, 0) for name in names] for e in equations]) if names else 0

    # If taking out some updates lowers the rank, a combination of the equations holds those and nothing else.
    honest, whole = [client for client in task.clients if client not in task.cheaters], rank()
    too_few = floor - len(task.cheaters - {"server"}) - 1
    return [few for few in combinations(honest, max(too_few, 0)) if rank(few) < whole]
