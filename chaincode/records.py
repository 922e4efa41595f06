"""What nodes sign. Every field is bounded, and an unknown field is refused."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Final, Literal

import rfc8785
from pydantic import BaseModel, ConfigDict, Field

MAX_MEMBERS = 100_000
MAX_ROUNDS = 1_000_000
MAX_FEATURES = 200_000
MAX_SAMPLES = 10**10
MAX_MODEL_BYTES = 4 * 2**30
# Canonical JSON writes a larger float as an integer that it then cannot read back.
MAX_NUMBER = 1e15
# The arithmetic of the built-in rules that new tasks declare. A task that declares none has version 1.
RULES_VERSION: Final = 2

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$"

Name = Annotated[str, Field(pattern=NAME_PATTERN)]
Text = Annotated[str, Field(max_length=256)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
PublicKey = Annotated[str, Field(pattern=r"^0[23][0-9a-f]{64}$")]
RoundId = Annotated[int, Field(ge=1, le=MAX_ROUNDS + 1)]
SampleCount = Annotated[int, Field(ge=0, le=MAX_SAMPLES)]
ClientCount = Annotated[int, Field(ge=1, le=MAX_MEMBERS)]
Accuracy = Annotated[float, Field(ge=0, le=1)]
Number = Annotated[float, Field(ge=-MAX_NUMBER, le=MAX_NUMBER)]
Whole = Annotated[int, Field(ge=-int(MAX_NUMBER), le=int(MAX_NUMBER))]
Scalar = bool | Whole | Number | Text | None
Parameters = Annotated[
    dict[Annotated[str, Field(max_length=63)], Scalar | Annotated[list[Scalar], Field(max_length=64)]],
    Field(max_length=32),
]
Nodes = Annotated[list[Name], Field(max_length=MAX_MEMBERS)]

Dtype = Literal["float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool"]
TransferFault = Literal["fetch-timeout", "unreachable", "damaged", "wrong-digest"]
FileFault = Literal["unreadable", "wrong-shape", "wrong-dtype", "non-finite", "out-of-range", "frozen-changed"]
MetadataFault = Literal["too-few-samples", "too-large"]
# What a rule did with a usable model, and which rule.
RULE_REASONS = ("filtered:", "precondition:")
RuleReason = Annotated[str, Field(pattern=r"^(filtered|precondition):[A-Za-z0-9._-]{1,70}$")]
Exclusion = (
    Literal["absent", "declined", "removed", "too-few-clients", MetadataFault, TransferFault, FileFault] | RuleReason
)
# The server does not vouch for having read these clients' answers.
UNREAD = ("absent", "removed")
DeclineReason = Literal["by-choice", "record-refused", "too-large", TransferFault, FileFault]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)


class Member(Strict):
    node_id: Name
    public_key: PublicKey


class Tensor(Strict):
    """A buffer is not trained. A frozen one never changes, so the task pins the digest of its values."""

    name: Text
    shape: Annotated[list[Annotated[int, Field(ge=0, le=MAX_MODEL_BYTES)]], Field(max_length=8)]
    dtype: Dtype
    buffer: bool
    frozen_sha256: Digest | None = Field(default=None, exclude_if=lambda digest: digest is None)
    nonnegative: bool = Field(default=False, exclude_if=lambda is_set: not is_set)

    @property
    def layout(self) -> tuple[str, list[int], str, bool]:
        """What two builds of one model share, whatever their first values."""
        return self.name, self.shape, self.dtype, self.buffer


class Encoding(Strict):
    """What silos that read their data apart must agree on. `meaning` names a table's columns and classes."""

    classes: Annotated[int, Field(ge=2, le=MAX_SAMPLES)]
    meaning: Annotated[list[Text], Field(max_length=MAX_FEATURES)]
    feature_mean: Annotated[list[Number], Field(max_length=MAX_FEATURES)]
    feature_std: Annotated[list[Annotated[Number, Field(gt=0)]], Field(max_length=MAX_FEATURES)]


class ModelSpec(Strict):
    name: Text
    input_mean: Annotated[list[Number], Field(max_length=64)]
    input_std: Annotated[list[Number], Field(max_length=64)]
    tensors: Annotated[list[Tensor], Field(min_length=1, max_length=10_000)]
    input_shape: Annotated[list[Annotated[int, Field(ge=1, le=MAX_MODEL_BYTES)]], Field(max_length=8)] = Field(
        default=[], exclude_if=lambda shape: not shape
    )
    encoding: Encoding | None = Field(default=None, exclude_if=lambda encoding: encoding is None)


class Rule(Strict):
    """The digests are of a user's own code, and of the file that each parameter names. An auditor needs the same."""

    name: Text
    parameters: Parameters = {}
    source_sha256: Digest | None = None
    files_sha256: Annotated[dict[Text, Digest], Field(max_length=64)] = Field(
        default={}, exclude_if=lambda files: not files
    )


class CohortRule(Rule):
    size: ClientCount
    seed: Digest


class Parent(Strict):
    """With `without`, the task is a repair: its first record closes that round again, without these clients."""

    task_id: Name
    round_id: RoundId
    sha256: Digest
    reason: Text
    without: Nodes | None = Field(default=None, exclude_if=lambda nodes: nodes is None)


class Record(Strict):
    """`node_id` is always the signer."""

    task_id: Name
    node_id: Name


class Task(Record):
    public_key: PublicKey
    members: Annotated[list[Member], Field(max_length=MAX_MEMBERS)]
    model: ModelSpec
    cohort_rule: CohortRule
    aggregator: Rule
    server_learning_rate: Annotated[Number, Field(gt=0)]
    defenses: Annotated[list[Rule], Field(max_length=32)]
    min_clients: ClientCount
    min_samples: Annotated[SampleCount, Field(ge=1)]
    max_samples: SampleCount
    max_model_size: Annotated[int, Field(ge=1, le=MAX_MODEL_BYTES)]
    rounds: Annotated[int, Field(ge=1, le=MAX_ROUNDS)]
    stop_at_accuracy: Accuracy | None
    keep_models: Literal["all"] | Annotated[int, Field(ge=1, le=MAX_ROUNDS)]
    parent: Parent | None
    weighting: Literal["samples", "equal"] = "samples"
    secret_sha256: Digest | None = None
    rules_version: Literal[1, 2] = Field(default=1, exclude_if=lambda version: version == 1)

    @property
    def repairs(self) -> Parent | None:
        return self.parent if self.parent and self.parent.without is not None else None

    @property
    def terms(self) -> dict[str, Any]:
        """What a repair must keep."""
        return self.model_dump(exclude={"task_id", "members", "parent"})


class MembershipChange(Record):
    sequence: Annotated[int, Field(ge=1, le=2 * MAX_MEMBERS)]


class Admission(MembershipChange):
    member: Member


class Removal(MembershipChange):
    member_id: Name


class Join(Record):
    task_tx_id: Digest
    num_samples: SampleCount
    address_sha256: Digest


class PrivateAddress(Strict):
    """Sent beside a join, and kept out of the blocks."""

    address: Text
    salt: Digest


class ModelRecord(Record):
    round_id: RoundId
    role: Literal["global", "local"]
    num_samples: Annotated[Whole, Field(ge=0)]
    training_accuracy: Accuracy | None
    test_accuracy: Accuracy | None
    training_loss: Number | None
    hyperparameters: Parameters
    weights_file: Text
    sha256: Digest
    size: Annotated[int, Field(ge=1, le=MAX_MODEL_BYTES)]
    base_sha256: Digest | None


class LocalModel(ModelRecord):
    role: Literal["local"]
    base_accuracy: Accuracy | None


class GlobalModel(ModelRecord):
    role: Literal["global"]
    min_clients: ClientCount
    membership: Annotated[int, Field(ge=0, le=2 * MAX_MEMBERS)]
    cohort: Nodes
    included: Nodes
    excluded: Annotated[dict[Name, Exclusion], Field(max_length=MAX_MEMBERS)]
    inputs_sha256: Digest
    skipped: Literal["too-few-clients", "by-rule"] | None
    root_sha256: Digest | None = None
    # Written only where there are any, so that other tasks' records stay as older auditors know them.
    favoured: Nodes = Field(default=[], exclude_if=lambda nodes: not nodes)
    # The lower median of the usable models' test accuracies, which no one claim decides. From rules version 2.
    median_test_accuracy: Accuracy | None = Field(default=None, exclude_if=lambda accuracy: accuracy is None)

    @property
    def usable(self) -> list[str]:
        """The clients whose models reached the server and fitted the task, whatever it then did with them."""
        kept_out = (
            client for client, why in self.excluded.items() if why.startswith((*RULE_REASONS, "too-few-clients"))
        )
        return in_node_order([*self.included, *kept_out])


class Decline(Record):
    round_id: RoundId
    reason: DeclineReason


class Finish(Record):
    round_id: RoundId
    sha256: Digest
    reason: Literal["rounds", "accuracy"]
    accuracy: Accuracy


def digest_of(value: Any) -> str:
    """SHA-256 of the canonical JSON (RFC 8785) of `value`."""
    return hashlib.sha256(rfc8785.dumps(value)).hexdigest()


def inputs_digest(tx_ids: Mapping[str, str]) -> str:
    """Binds a global model to the very answers that its server read, so nobody can swap one later."""
    return digest_of(dict(tx_ids))


def weights_file(sha256: str) -> str:
    return f"{sha256}.safetensors"


def in_node_order(node_ids: Iterable[str]) -> list[str]:
    """Shorter names first, so that client-2 comes before client-10. Every sum runs in this order."""
    return sorted(node_ids, key=lambda node_id: (len(node_id), node_id))
