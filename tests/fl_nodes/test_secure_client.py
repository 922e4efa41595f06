"""A client keeps its update hidden, whatever a server and a ledger that work together show it."""

import json

import numpy as np
import pytest

from fedwitness.chaincode import records
from fedwitness.fl_nodes.algorithms.secure.client import Memory, Participant, Refused
from fedwitness.fl_nodes.algorithms.secure.encoding import Layout
from fedwitness.fl_nodes.algorithms.secure.escrow import PRIME, guardians_of, recover, split
from fedwitness.fl_nodes.algorithms.secure.primitives import KeyPair, add_masks, encrypt, sha256
from fedwitness.fl_nodes.algorithms.secure.server import Coordinator
from fedwitness.fl_nodes.algorithms.secure.steps import result_of
from fedwitness.fl_nodes.algorithms.secure.sums import GroupSum, mean_figures
from fedwitness.fl_nodes.algorithms.secure.tags import add_tags, is_in_range, tag_of
from fedwitness.fl_nodes.exchange.store import ModelStore
from fedwitness.fl_nodes.history import PhaseStep, Signed
from fedwitness.fl_nodes.nodes.mask_memory import MaskMemory, RoundIsOver, forget_before, kept_secrets, load_vector
from fedwitness.fl_nodes.weights import UnusableModel

TENSORS = [
    records.Tensor(name="w", shape=[500], dtype="float32", buffer=False),
    records.Tensor(name="variance", shape=[4], dtype="float32", buffer=True, nonnegative=True),
]
BASE = {"w": np.zeros(500, np.float32), "variance": np.ones(4, np.float32)}
A, B, C, D, E = CLIENTS = [f"client-{n}" for n in range(5)]
GLOBAL = "ab" * 32


def layout_of(**terms):
    terms = {"min_clients": 2, "groups": 1, "clip": 8.0, "max_norm": None, "max_attempts": 3} | terms
    task = records.Task.model_construct(
        task_id="task",
        node_id="server",
        model=records.ModelSpec.model_construct(tensors=TENSORS),
        weighting="samples",
        secure=records.SecureAggregation(**terms),
    )
    return Layout(task)


def signed(record):
    return Signed(record, 0, records.digest_of(record.model_dump()))


def trained(number, size=0.01):
    rng = np.random.default_rng(number)
    return {"w": rng.normal(0, size, 500).astype(np.float32), "variance": np.float32([0, 0.5, 1e9, number])}


class Scene:
    """Real clients and a real coordinator, with no contract between them."""

    def __init__(self, folder, samples=(10, 20, 30, 40, 50), **terms):
        self.folder, self.layout, self.store = folder, layout_of(**terms), ModelStore(folder, "all")
        self.models = {client: trained(n) for n, client in enumerate(CLIENTS)}
        self.clients = {client: self.start(client) for client in CLIENTS}
        self.keys = {client: self.key(client, count) for client, count in zip(CLIENTS, samples, strict=True)}
        self.server = Coordinator(
            self.layout,
            1,
            self.keys,
            lambda masked: load_vector(self.store, masked.sha256, self.layout),
            lambda arrays: self.store.save(arrays).ref,
        )

    def start(self, client, model=None):
        storage = MaskMemory(self.folder / client, 1, self.store, self.layout)
        mine = self.layout.contribution(
            model or self.models[client], BASE, {"test_accuracy": 0.5, "training_loss": 0.25}
        )
        places = {client: n for n, client in enumerate(CLIENTS)}
        return Participant(client, self.layout, CLIENTS, places, mine, storage.recall(GLOBAL), storage)

    def key(self, client, count, **changes):
        one = self.clients[client]
        fields = {"task_id": "task", "node_id": client, "round_id": 1, "key": one.public_key, "num_samples": count}
        fields |= {"share_key": one.share_key, "task_tx_id": "cd" * 32, "global_tx_id": GLOBAL, "hyperparameters": {}}
        return signed(records.MaskKey(**fields | {"figures": list(one.contribution.figures)} | changes))

    def ask(self, steps, request, who=None):
        """Returns the steps with this one, and the replies of `who`."""
        steps = [*steps, PhaseStep(signed(request))]
        for client in request.clients if who is None else who:
            steps[-1].replies[client] = signed(self.clients[client].reply(steps, self.keys))
        return steps

    def roster(self, clients=CLIENTS, who=None, **changes):
        request = self.server.first_request(0, CLIENTS)
        keys = records.inputs_digest({client: self.keys[client].tx_id for client in clients})
        return self.ask([], request.model_copy(update={"clients": clients, "keys_sha256": keys} | changes), who)

    def then(self, steps, who=None, **changes):
        return self.ask(steps, self.server.next_request(steps, {}).model_copy(update=changes), who)

    def finish(self, steps):
        while not result_of(steps):
            request = self.server.next_request(steps, {})
            steps = self.ask(steps, request, [] if request.phase == "result" else None)
        return GroupSum(self.layout, self.keys, steps, self.store.load)


def refuses(reason):
    return pytest.raises(Refused, check=lambda refused: refused.reason == reason)


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


@pytest.mark.parametrize("phase", [None, "roster", "sum", "unmask"])
def test_the_sum_is_the_weighted_mean_whenever_a_client_vanishes(scene, phase):
    steps = scene.roster(who=CLIENTS[:4] if phase == "roster" else None)
    if phase in ("sum", "unmask"):
        steps = scene.then(steps, CLIENTS[:4] if phase == "sum" else None)
    if phase == "unmask":
        steps = scene.then(scene.then(steps, CLIENTS[:4]), CLIENTS[:4])
    total = scene.finish(steps)
    assert total.clients == (CLIENTS[:4] if phase in ("roster", "sum") else CLIENTS)
    weights = [scene.keys[client].record.num_samples for client in total.clients]
    mean = {n: np.average([scene.models[c][n].astype(float) for c in total.clients], 0, weights) for n in BASE}
    assert 0 < np.abs(total.update() - mean["w"]).max() <= len(weights) * 8 / 2**31 * 150 / sum(weights)
    np.testing.assert_allclose(total.buffers(BASE)["variance"], mean["variance"], 1e-6, 1e-8)
    assert total.fault(BASE) is None and total.buffers(BASE)["variance"].min() >= 0
    figures = {"test_accuracy": 0.5, "training_accuracy": None, "training_loss": 0.25, "num_samples": sum(weights)}
    assert mean_figures([total]) == pytest.approx(figures)


def test_a_masked_vector_is_noise_even_once_its_own_seed_is_open(scene):
    steps = scene.then(scene.then(scene.roster()))
    words = scene.server.load_vector(steps[0].replies[A].record).copy()
    add_masks(words, scene.layout.wide, [(bytes.fromhex(steps[2].replies[A].record.seed), False)])
    assert np.abs(words.view(np.int32) / 2**31).mean() == pytest.approx(0.5, abs=0.06)


def test_a_figure_that_one_client_lacks_is_summed_by_none(scene):
    scene.keys[E] = scene.key(E, 50, figures=["training_loss"])
    total = scene.finish(scene.roster())
    assert list(total.figure_totals()) == ["training_loss"] and not total.integers[:4].any()


@pytest.mark.parametrize(
    ("clients", "reason"), [([A], "too-few"), ([A, A], "bad-request"), ([B, A], "bad-request"), ([B, C], "bad-request")]
)
def test_a_client_joins_no_roster_and_confirms_no_sum_below_its_floor(scene, clients, reason):
    with refuses(reason):
        scene.roster(clients, [A])
    with refuses(reason):
        scene.then(scene.roster(), [A], clients=clients)


@pytest.mark.parametrize("change", [{"global_tx_id": "00" * 32}, {"task_tx_id": "00" * 32}, {"key": "02" + "ff" * 32}])
def test_a_client_shares_no_sum_with_one_that_was_told_something_else(scene, change):
    scene.keys[B] = scene.key(B, 20, **change)
    with refuses("bad-request"):
        scene.roster(who=[A])


def test_a_client_keeps_to_its_group(tmp_path):
    with refuses("bad-request"):
        Scene(tmp_path, groups=2).roster([A, B], [A])


def test_a_client_confirms_one_sum_of_a_roster(scene):
    scene.then(masked := scene.roster())
    scene.clients[A] = scene.start(A)
    with refuses("out-of-turn"):
        scene.then(masked, [A], clients=CLIENTS[:4])


def test_a_client_opens_nothing_until_all_have_confirmed_with_tags_that_add_up(scene):
    steps = scene.then(masked := scene.roster(), CLIENTS[:4])
    unmask = records.UnmaskRequest(**scene.server.following(steps[-1], {}))
    for request in unmask, records.RecoverRequest(**unmask.model_dump(exclude={"phase"}), missing=[B]):
        with refuses("unconfirmed"):
            scene.ask(steps, request, [A])
    other = Scene(scene.folder / "other")
    with refuses("unconfirmed"):
        other.then(other.then(other.roster(), tag="0" * 128), [A])
    assert scene.finish(scene.then(masked)).clients == CLIENTS


def test_a_client_that_has_opened_joins_no_other_attempt_even_after_a_restart(scene):
    confirmed = scene.then(scene.roster())
    scene.then(confirmed, [A])
    scene.clients[A] = scene.start(A)
    with refuses("out-of-turn"):
        scene.roster(CLIENTS[:4], [A], step=3)


def test_a_client_that_has_moved_on_opens_nothing_of_an_earlier_attempt(scene):
    confirmed = scene.then(scene.roster())
    later = scene.roster(CLIENTS[:4], [A], step=3)
    unmask = scene.server.next_request(confirmed, {})
    for request in unmask, records.RecoverRequest(**unmask.model_dump(exclude={"phase"}), missing=[B]):
        with refuses("out-of-turn"):
            scene.ask([*later, *confirmed], request, [A])
    with refuses("out-of-turn"):
        scene.roster(who=[A])


def test_a_restarted_client_repeats_its_vector_and_masks_no_other_update(scene):
    first = scene.roster(who=[A])[0].replies[A]
    scene.clients[A] = scene.start(A, trained(99))
    assert scene.roster(who=[A])[0].replies[A] == first
    with refuses("restarted"):
        scene.roster(CLIENTS[:4], [A], step=3)


def test_a_round_that_is_over_or_forked_or_damaged_is_not_played_again(scene):
    def memory(round_id):
        return MaskMemory(scene.folder / A, round_id, scene.store, scene.layout)

    secret = memory(1).recall(GLOBAL).secret
    assert (scene.folder / A / "00000001").stat().st_mode & 0o077 == 0
    with pytest.raises(RoundIsOver, match="another global record"):
        memory(1).recall("00" * 32)
    memory(1).forget()
    with pytest.raises(RoundIsOver, match="has closed"):
        memory(1).recall(GLOBAL)
    assert memory(2).recall(GLOBAL).secret != secret
    with pytest.raises(RoundIsOver, match="later round"):
        memory(1).recall(GLOBAL)
    with (scene.folder / A / "00000002").open("a") as file:
        file.write('{"secret": "torn')
    with pytest.raises(RoundIsOver, match="damaged"):
        memory(2).recall(GLOBAL)


def test_a_client_refuses_terms_that_would_saturate_or_erase_its_update(tmp_path):
    with pytest.raises(UnusableModel, match=r"secure_aggregation\.clip is 0\.001"):
        layout_of(clip=0.001).contribution(trained(0), BASE, {})
    assert layout_of(clip=0.03).contribution(trained(0), BASE, {}).clipped == (abs(trained(0)["w"]) > 0.03).sum() > 0
    with refuses("too-coarse"):
        Scene(tmp_path, samples=(10, 10, 10, 10, 10**9)).roster(who=[A])


def test_which_figures_a_client_has_does_not_depend_on_their_values():
    for loss in 1e30, float("inf"), float("nan"):
        assert layout_of().contribution(BASE, BASE, {"training_loss": loss}).figures == {"training_loss": 2**32}


def test_a_crash_before_the_secret_is_written_does_not_cost_the_round(scene, monkeypatch):
    memory = MaskMemory(scene.folder / A, 2, scene.store, scene.layout)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Memory, "model_dump_json", lambda _: 1 / 0)
        memory.recall(GLOBAL)
    assert memory.recall(GLOBAL).global_tx_id == GLOBAL


@pytest.mark.parametrize("close", ["forget", "crash", "next round"])
def test_a_closed_round_leaves_only_its_mask_secret(scene, close):
    folder = scene.folder / A
    memory = MaskMemory(folder, 1, scene.store, scene.layout).recall(GLOBAL)

    def has_secret():
        return any(memory.secret in file.read_text() for file in folder.rglob("0*"))

    forget_before(folder, 1)
    assert has_secret()
    if close == "forget":
        MaskMemory(folder, 1, scene.store, scene.layout).forget()
    elif close == "crash":
        forget_before(folder, 2)
    else:
        MaskMemory(folder, 2, scene.store, scene.layout).recall(GLOBAL)
    assert not has_secret() and kept_secrets(folder, None)[1] == memory.mask_secret


def test_a_mask_secret_opens_no_share_that_its_client_guards(scene):
    summed = scene.then(scene.roster())[-1]
    dealt, memory = summed.replies[A].record.escrow[B], MaskMemory(scene.folder / B, 1, None, None).recall(GLOBAL)

    def opens(secret, point):
        agreed = KeyPair(bytes.fromhex(secret)).agree(point)
        return (
            sha256(encrypt(bytes.fromhex(dealt.encrypted), agreed, "share", summed.request.tx_id, A, B)) == dealt.sha256
        )

    dealer = scene.keys[A].record
    assert opens(memory.secret, dealer.share_key)
    assert not opens(memory.mask_secret, dealer.share_key) and not opens(memory.mask_secret, dealer.key)


def test_a_round_that_an_earlier_release_began_is_finished_and_then_erased(scene):
    (file := scene.folder / B / "00000001").write_text(json.dumps({"secret": "12" * 32, "global_tx_id": GLOBAL}) + "\n")
    scene.clients[B] = scene.start(B)
    scene.keys[B] = scene.key(B, 20)
    assert "share_key" not in scene.keys[B].record.model_dump()
    # B's share of A's seed is needed, and so is C's.
    unmask = scene.then(scene.then(scene.roster()), who=[B, C, D, E])
    assert scene.finish(scene.then(unmask, who=[B, C])).clients == CLIENTS
    forget_before(file.parent, 2)
    assert not file.read_bytes() and not kept_secrets(file.parent, None)


def test_a_converged_client_stays_in(scene):
    scene.clients[A] = scene.start(A, trained(0, size=1e-10))
    assert scene.finish(scene.roster()).clients == CLIENTS


@pytest.mark.parametrize(("place", "fault"), [(-1, "impossible-sum"), (7, "impossible-sum"), (None, "max-norm")])
def test_a_sum_that_would_ruin_the_model_has_a_fault(tmp_path, place, fault):
    scene = Scene(tmp_path, max_norm=0.05)
    total = scene.finish(scene.roster())
    if place:  # A trained value beyond `clip`, or the high word of a variance.
        total.integers[[place]] += np.uint32(2**31 if place < 0 else 2**32 - 5)
    assert total.fault(BASE) == fault


def test_the_most_clients_at_the_bound_do_not_overflow():
    layout, keys = layout_of(), [records.MaskKey.model_construct(num_samples=n + 1, figures=[]) for n in range(1024)]
    for sign in 1, -1:
        mine = layout.contribution(BASE | {"w": np.full(500, sign * 8, np.float32)}, BASE, {})
        total = sum(layout.quantise(mine, key, keys)[-1:].view(np.int32).astype(int) for key in keys)
        assert abs(total[0] - sign * 2**30) <= 512


def test_tags_add_up_and_catch_any_change_within_the_range():
    rng, seed = np.random.default_rng(0), bytes(32)
    vectors = rng.integers(0, 2**32, (3, 40_000), np.uint32)
    total = vectors.sum(axis=0, dtype=np.uint64)
    assert is_in_range(total, 3) and tag_of(total, seed) == add_tags(tag_of(vector, seed) for vector in vectors)
    for place, change in (0, 1), (39_999, 2**32), (20_000, 2**63):
        false = total.copy()
        false[place] += np.uint64(change)
        assert tag_of(false, seed) != tag_of(total, seed)
    assert not is_in_range(false, 3)


def test_any_threshold_of_guardians_recovers_a_seed_and_fewer_do_not():
    seed, clients = (PRIME - 1).to_bytes(32), [f"c{n}" for n in range(9)]
    guardians = guardians_of("c7", clients, 3)
    assert guardians == ["c8", "c0", "c1", "c2", "c3", "c4"] and guardians_of("c0", clients[:3], 3) == []
    shares = dict(zip(guardians, split(seed, 6, 3, b"random"), strict=True))
    escrow = {name: records.EscrowShare(encrypted="0" * 64, sha256=sha256(share)) for name, share in shares.items()}
    confirm = records.Confirm.model_construct(node_id="c7", escrow=escrow)
    given = {name: shares[name].hex() for name in ("c8", "c1", "c4")}
    assert recover(confirm, clients, 3, given | {"c0": "11" * 32}) == seed not in shares.values()
    assert recover(confirm, clients, 3, given | {"c4": "11" * 32}) is None
