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

Dtype = Literal["bfloat16", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool"]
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
# What a sample's `y` holds: a class, real numbers, a 0 or 1 for each label, or the next token at each place.
Targets = Literal["classes", "numbers", "labels", "tokens"]
DeclineReason = Literal["by-choice", "unavailable", "record-refused", "too-large", TransferFault, FileFault]


def optional(default: Any = None) -> Any:
    """Declare a field that is written only where it has another value, so that earlier records keep their bytes."""
    return Field(default=default, exclude_if=lambda value: value == default)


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
    frozen_sha256: Digest | None = optional()
    nonnegative: bool = optional(False)

    @property
    def layout(self) -> tuple[str, list[int], str, bool]:
        """What two builds of one model share, whatever their first values."""
        return self.name, self.shape, self.dtype, self.buffer


class Encoding(Strict):
    """What silos that read their data apart must agree on. `meaning` names a table's columns and classes."""

    classes: Annotated[int, Field(ge=1, le=MAX_SAMPLES)]
    meaning: Annotated[list[Text], Field(max_length=MAX_FEATURES)]
    feature_mean: Annotated[list[Number], Field(max_length=MAX_FEATURES)]
    feature_std: Annotated[list[Annotated[Number, Field(gt=0)]], Field(max_length=MAX_FEATURES)]
    target_mean: Annotated[list[Number], Field(max_length=MAX_FEATURES)] = optional([])
    target_std: Annotated[list[Annotated[Number, Field(gt=0)]], Field(max_length=MAX_FEATURES)] = optional([])


class FileRef(Strict):
    """A safetensors file, which its holder serves by its digest."""

    sha256: Digest
    size: Annotated[int, Field(ge=1, le=MAX_MODEL_BYTES)]


class FrozenFile(FileRef):
    """The tensors that training never changes. They are in no round's files, and travel at most once."""

    tensors: Annotated[list[Tensor], Field(min_length=1, max_length=10_000)]


class ModelSpec(Strict):
    """`tensors` are those in each round's files. `tied` maps a further name of a tensor to the one that is listed."""

    name: Text
    input_mean: Annotated[list[Number], Field(max_length=64)]
    input_std: Annotated[list[Number], Field(max_length=64)]
    tensors: Annotated[list[Tensor], Field(min_length=1, max_length=10_000)]
    input_shape: Annotated[list[Annotated[int, Field(ge=1, le=MAX_MODEL_BYTES)]], Field(max_length=8)] = optional([])
    encoding: Encoding | None = optional()
    frozen: FrozenFile | None = optional()
    tied: Annotated[dict[Text, Text], Field(max_length=10_000)] = optional({})


class Rule(Strict):
    """The digests are of a user's own code, and of the file that each parameter names. An auditor needs the same."""

    name: Text
    parameters: Parameters = {}
    source_sha256: Digest | None = None
    files_sha256: Annotated[dict[Text, Digest], Field(max_length=64)] = optional({})


class CohortRule(Rule):
    size: ClientCount
    seed: Digest


class ObjectiveRule(Rule):
    """Says what a reader needs to know of the objective without running it."""

    targets: Targets
    metric: Text
    higher_is_better: bool


class Payloads(Strict):
    """The tensors that an algorithm sends beside the model, from the server and from each client."""

    server: Annotated[list[Tensor], Field(max_length=30_000)]
    client: Annotated[list[Tensor], Field(max_length=30_000)]


class StartFrom(Strict):
    """The file or the earlier run that a task starts from: its name, its digest, and that of the first global model."""

    name: Text
    sha256: Digest
    first_model_sha256: Digest


class Parent(Strict):
    """With `without`, the task is a repair: its first record closes that round again, without these clients."""

    task_id: Name
    round_id: RoundId
    sha256: Digest
    reason: Text
    without: Nodes | None = optional()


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
    rules_version: Literal[1, 2] = optional(1)
    # Without these, a task is FedAvg on a classifier, with plain steps at a constant rate.
    algorithm: Rule | None = optional()
    payloads: Payloads | None = optional()
    server_optimizer: Rule | None = optional()
    schedule: Rule | None = optional()
    objective: ObjectiveRule | None = optional()
    #: It ends once the objective's own metric is this good.
    stop_at: Number | None = optional()
    start_from: StartFrom | None = optional()
    #: For each rule that runs models on data of the server's own, by its label, the digest of those samples.
    server_data_sha256: Annotated[dict[Text, Digest], Field(max_length=64)] = optional({})

    @property
    def targets(self) -> Targets:
        return self.objective.targets if self.objective else "classes"

    @property
    def metric(self) -> str:
        """The objective's own metric."""
        return self.objective.metric if self.objective else "accuracy"

    @property
    def higher_is_better(self) -> bool:
        return not self.objective or self.objective.higher_is_better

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
    #: What the algorithm sends beside the model.
    payload: FileRef | None = optional()


class LocalModel(ModelRecord):
    role: Literal["local"]
    base_accuracy: Accuracy | None
    #: Where the objective's own metric is not accuracy: its value on the client's test samples, before and after.
    base_score: Number | None = optional()
    test_score: Number | None = optional()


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
    #: The file of the scores that the rules had of the server's data, so that an audit needs none of that data.
    scores_sha256: Digest | None = optional()
    favoured: Nodes = optional([])
    # The lower median of the usable models' test accuracies, which no one claim decides. From rules version 2.
    median_test_accuracy: Accuracy | None = optional()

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
    reason: Literal["rounds", "accuracy", "score"]
    accuracy: Accuracy | None
    #: The objective's own metric, in a task with `stop_at`.
    score: Number | None = optional()


def has_reached(score: float | None, target: float | None, higher_is_better: bool = True) -> bool:
    """Whether a stop rule is met."""
    if score is None or target is None:
        return False
    return score >= target if higher_is_better else score <= target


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
