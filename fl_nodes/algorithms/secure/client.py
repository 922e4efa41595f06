"""A client's side of a secure round. It trusts neither the server nor the ledger, and checks each request itself."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol

from fedwitness.chaincode import records

from ...file_format import bytes_of
from ...history import PhaseStep, Signed
from ...weights import digest_of_pieces
from .encoding import Contribution, Layout, TooCoarse
from .escrow import guardians_of, split
from .masker import Masker
from .primitives import KeyPair, Words, derive, encrypt, sha256
from .steps import group_of, is_confirmed, keys_digest
from .tags import challenge_of, tag_of


class Memory(records.Strict):
    """What a client has done in a round. Each change is stored before the reply that it allows is sent."""

    format: Literal[1] = 1
    #: The key that opens the shares which it guards follows from this. It is erased when the round closes.
    secret: records.Digest
    #: Its masks follow from this, and it is kept for a replay. In a round begun by an earlier release, `secret` serves.
    mask_secret: records.Digest | None = None
    global_tx_id: records.Digest
    #: Which noise its first training had. After a restart it trains with the same, since its key is signed for that.
    repeats: int | None = None
    #: The step of the latest roster that it has joined. It acts in no earlier attempt.
    step: int = 0
    roster_tx_id: records.Digest | None = None
    #: The digest of what it masked. After a restart, it masks nothing else in this round.
    contribution_sha256: records.Digest | None = None
    vector: records.FileRef | None = None
    sum_tx_id: records.Digest | None = None
    #: Whether it has given out its seed, or a share of another's. If so, it joins no further attempt.
    has_opened: bool = False


class Storage(Protocol):
    """Where a client keeps what must outlast a crash. Its owner syncs it before it sends a reply."""

    def remember(self, memory: Memory) -> None: ...

    def save_vector(self, words: Words) -> records.FileRef: ...

    def load_vector(self, file: records.FileRef) -> Words: ...


class Refused(Exception):
    """The client will not do what a request asks."""

    def __init__(self, reason: records.WithdrawReason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Participant:
    """One client in one round. Asked the same twice, even across a restart, it gives the same reply.

    `places` has the clients that it would share a sum with, each with its place in the order of admission.
    `provenance` is what the training behind `contribution` started from.
    """

    def __init__(
        self,
        node_id: str,
        layout: Layout,
        cohort: Sequence[str],
        places: Mapping[str, int],
        contribution: Contribution,
        memory: Memory,
        storage: Storage,
        provenance: records.Provenance | None = None,
    ) -> None:
        self.node_id = node_id
        self.layout = layout
        self.group = group_of(node_id, places, layout.terms)
        self.contribution = contribution
        self._provenance = provenance
        self._cohort = cohort
        self._places = places
        self._memory = memory
        self._storage = storage
        self._secret = bytes.fromhex(memory.secret)
        self._masker = Masker(node_id, memory.mask_secret or memory.secret)
        self._share_keys = KeyPair(self._secret)
        self.public_key = self._masker.public_key
        self.share_key = self._share_keys.public if memory.mask_secret else None

    def reply(self, steps: Sequence[PhaseStep], keys: Mapping[str, Signed[records.MaskKey]]) -> records.Reply:
        """Answer the last of its group's steps, or raise `Refused`."""
        request = steps[-1].request.record
        if isinstance(request, records.RosterRequest):
            return self._mask(steps[-1], keys)
        joined = _step_named(self._memory.roster_tx_id, steps).request
        roster = joined.record
        if keys_digest(roster.clients, keys) != getattr(roster, "keys_sha256", None):
            raise Refused("bad-request", "the ledger shows other keys than those of its roster")
        members = {client: keys[client].record for client in roster.clients}
        if isinstance(request, records.SumRequest):
            return self._confirm(steps[-1], request, members)
        confirmed = _step_named(self._memory.sum_tx_id, steps)
        if not is_confirmed(confirmed):
            raise Refused("unconfirmed", "not every client has confirmed the sum, or their tags do not add up to its")
        self._remember(has_opened=True)
        if isinstance(request, records.RecoverRequest):
            return records.Shares(
                **reply_fields(self.node_id, steps[-1]), shares=self._shares(request, confirmed, members)
            )
        return records.Open(**reply_fields(self.node_id, steps[-1]), seed=self._masker.own_seed(joined.tx_id).hex())

    def _mask(self, step: PhaseStep, keys: Mapping[str, Signed[records.MaskKey]]) -> records.Masked:
        request, tx_id, memory, mine = step.request.record, step.request.tx_id, self._memory, self.contribution
        if tx_id != memory.roster_tx_id:
            if memory.has_opened or request.step <= memory.step:
                raise Refused("out-of-turn", "it has opened its mask in this round, or has joined a later attempt")
            digest = digest_of_pieces(map(bytes_of, (mine.update, mine.buffers)))
            if memory.contribution_sha256 not in (None, digest):
                raise Refused("restarted", "it has masked another update in this round, before it was restarted")
            roster = self._checked_roster(request, keys)
            try:
                words = self.layout.quantise(mine, roster[self.node_id], list(roster.values()))
            except TooCoarse:
                advice = "Lower secure_aggregation.clip, or weigh the clients equally"
                raise Refused("too-coarse", f"rounding would leave little of its update. {advice}") from None
            try:
                self._masker.mask(words, self.layout.wide, tx_id, roster)
            except ValueError:
                raise Refused("bad-request", "a key of the roster is not a point of the curve") from None
            vector = self._storage.save_vector(words)
            self._remember(
                step=request.step, roster_tx_id=tx_id, contribution_sha256=digest, vector=vector, sum_tx_id=None
            )
        assert self._memory.vector
        return records.Masked(**reply_fields(self.node_id, step), **self._memory.vector.model_dump())

    def _checked_roster(
        self, request: records.Request, keys: Mapping[str, Signed[records.MaskKey]]
    ) -> dict[str, records.MaskKey]:
        terms = self.layout.terms
        self._require_among(request.clients, self._cohort)
        if strangers := [client for client in request.clients if client not in self._places]:
            raise Refused("not-a-peer", f"the roster has {', '.join(strangers[:5])}, whom its `peers` do not list")
        if any(group_of(client, self._places, terms) != self.group for client in request.clients):
            raise Refused("bad-request", "the roster mixes groups")
        if keys_digest(request.clients, keys) != getattr(request, "keys_sha256", None):
            raise Refused("bad-request", "the ledger shows other keys than those of the roster")
        roster = {client: keys[client].record for client in request.clients}
        own = roster[self.node_id]
        if (own.key, own.global_tx_id) != (self.public_key, self._memory.global_tx_id):
            raise Refused("restarted", "it no longer has the key that the roster names")
        if own.provenance not in (None, self._provenance):  # A replay would take the new update for a cheat.
            raise Refused("restarted", "its data, code or platform have changed since it signed its key")
        if any((key.task_tx_id, key.global_tx_id) != (own.task_tx_id, own.global_tx_id) for key in roster.values()):
            raise Refused("bad-request", "another client was given another task, model or settings")
        return roster

    def _confirm(
        self, step: PhaseStep, request: records.SumRequest, members: Mapping[str, records.MaskKey]
    ) -> records.Confirm:
        memory, tx_id, threshold = self._memory, step.request.tx_id, self.layout.terms.min_clients
        if request.previous_tx_id != memory.roster_tx_id or memory.sum_tx_id not in (None, tx_id):
            raise Refused("out-of-turn", "the sum is of another attempt, or it has confirmed another")
        self._require_among(request.clients, list(members))
        assert memory.vector and memory.roster_tx_id
        seed = self._masker.own_seed(memory.roster_tx_id)
        guardians = guardians_of(self.node_id, request.clients, threshold)
        shares = split(seed, len(guardians), threshold, derive(self._secret, "polynomial", tx_id))
        sealed = self._masker.sealed(memory.roster_tx_id, members, request.clients)
        escrow = {
            guardian: records.EscrowShare(
                encrypted=encrypt(share, self._agree(members[guardian]), "share", tx_id, self.node_id, guardian).hex(),
                sha256=sha256(share),
            )
            for guardian, share in zip(guardians, shares, strict=True)
        }
        tag = tag_of(self._storage.load_vector(memory.vector), challenge_of(request))
        self._remember(sum_tx_id=tx_id)
        fields = reply_fields(self.node_id, step)
        return records.Confirm(**fields, tag=tag, seed_sha256=sha256(seed), sealed=sealed, escrow=escrow)

    def _shares(
        self, request: records.RecoverRequest, confirmed: PhaseStep, members: Mapping[str, records.MaskKey]
    ) -> dict[str, str]:
        shares, tx_id = {}, confirmed.request.tx_id
        for dealer in set(request.missing).intersection(confirmed.request.record.clients):
            if dealt := getattr(confirmed.replies[dealer].record, "escrow", {}).get(self.node_id):
                agreed = self._agree(members[dealer])
                share = encrypt(bytes.fromhex(dealt.encrypted), agreed, "share", tx_id, dealer, self.node_id)
                if sha256(share) == dealt.sha256:
                    shares[dealer] = share.hex()
        return shares

    def _require_among(self, clients: list[str], allowed: Sequence[str]) -> None:
        if clients != records.in_node_order(set(clients).intersection(allowed)) or self.node_id not in clients:
            raise Refused("bad-request", "the request lists a client twice, out of order, or that it may not")
        if len(clients) < (least := self.layout.terms.min_clients):
            raise Refused("too-few", f"it is asked into a sum of {len(clients)}, and the least is {least}")

    def _agree(self, other: records.MaskKey) -> bytes:
        """Return the secret under which it and another client exchange shares."""
        try:
            return self._share_keys.agree(other.share_key or other.key)
        except ValueError:
            raise Refused("bad-request", f"the key of {other.node_id} is not a point of the curve") from None

    def _remember(self, **changes: Any) -> None:
        if (memory := self._memory.model_copy(update=changes)) != self._memory:
            self._storage.remember(memory)
            self._memory = memory


def reply_fields(node_id: str, step: PhaseStep) -> dict[str, Any]:
    """Return the fields that every reply to this step has."""
    place = step.request.record.model_dump(include={"task_id", "round_id", "group", "step"})
    return place | {"node_id": node_id, "request_tx_id": step.request.tx_id}


def _step_named(tx_id: str | None, steps: Sequence[PhaseStep]) -> PhaseStep:
    for step in steps:
        if step.request.tx_id == tx_id:
            return step
    raise Refused("out-of-turn", "the request is not of the attempt that it has joined and confirmed")
