"""The parts of a task record: its members, its model, its rules and where it starts."""

from typing import Annotated

from pydantic import Field

from .fields import (
    MAX_FEATURES,
    MAX_GROUPS,
    MAX_MODEL_BYTES,
    MAX_SAMPLES,
    MAX_SUMMED,
    ClientCount,
    Digest,
    Dtype,
    FileRef,
    Name,
    Nodes,
    Number,
    Parameters,
    PublicKey,
    RoundId,
    Strict,
    Targets,
    Text,
    optional,
)


class Member(Strict):
    """A node, and the public key that must sign its records."""

    node_id: Name
    public_key: PublicKey


class Tensor(Strict):
    """Describes one tensor of a model. A buffer is not trained. A frozen one never changes, so its digest is pinned."""

    name: Text
    shape: Annotated[list[Annotated[int, Field(ge=0, le=MAX_MODEL_BYTES)]], Field(max_length=8)]
    dtype: Dtype
    buffer: bool
    frozen_sha256: Digest | None = optional()
    nonnegative: bool = optional(False)

    @property
    def layout(self) -> tuple[str, list[int], str, bool]:
        """The properties that two builds of one model share, whatever their initial values."""
        return self.name, self.shape, self.dtype, self.buffer


class Encoding(Strict):
    """How raw data becomes inputs and targets. Silos that each read their own data must agree on it.

    `meaning` names a table's columns and classes.
    """

    classes: Annotated[int, Field(ge=1, le=MAX_SAMPLES)]
    meaning: Annotated[list[Text], Field(max_length=MAX_FEATURES)]
    feature_mean: Annotated[list[Number], Field(max_length=MAX_FEATURES)]
    feature_std: Annotated[list[Annotated[Number, Field(gt=0)]], Field(max_length=MAX_FEATURES)]
    target_mean: Annotated[list[Number], Field(max_length=MAX_FEATURES)] = optional([])
    target_std: Annotated[list[Annotated[Number, Field(gt=0)]], Field(max_length=MAX_FEATURES)] = optional([])


class Reading(Strict):
    """The server's `data` settings that `encoding` does not show. No rule reads them, but `predict` does."""

    #: The columns of a table with no header.
    columns: Annotated[list[Text], Field(max_length=MAX_FEATURES)] = optional([])
    relabel: Annotated[dict[Text, Text], Field(max_length=MAX_FEATURES)] = optional({})
    #: What parts the tags in a label's cell.
    separator: Text | None = optional()
    #: The side to which pictures are resized.
    size: Annotated[int, Field(ge=1, le=2**16)] | None = optional()


class FrozenFile(FileRef):
    """The file of the tensors that training never changes. They are in no round's files, and travel at most once."""

    tensors: Annotated[list[Tensor], Field(min_length=1, max_length=10_000)]


class Structure(Strict):
    """Pins what a model computes. Another model has this structure if it has the same source, or the same trace."""

    #: Of its code and its parameters.
    source_sha256: Digest
    #: Of the operations of a forward pass, or of a Keras model's config. Some models have none.
    trace_sha256: Digest | None = optional()
    #: Whether other values or random numbers may give another trace.
    trace_varies: bool = optional(False)
    #: The version of each library that the digests depend on.
    libraries: Annotated[dict[Text, Text], Field(max_length=64)]


class ModelSpec(Strict):
    """Describes a task's model: its inputs, its tensors and its structure.

    `tensors` are those in each round's files. `tied` maps a further name of a tensor to the one that is listed.
    """

    name: Text
    input_mean: Annotated[list[Number], Field(max_length=64)]
    input_std: Annotated[list[Number], Field(max_length=64)]
    tensors: Annotated[list[Tensor], Field(min_length=1, max_length=10_000)]
    input_shape: Annotated[list[Annotated[int, Field(ge=1, le=MAX_MODEL_BYTES)]], Field(max_length=8)] = optional([])
    encoding: Encoding | None = optional()
    reading: Reading | None = optional()
    frozen: FrozenFile | None = optional()
    tied: Annotated[dict[Text, Text], Field(max_length=10_000)] = optional({})
    #: Those of a built-in model, with a file by its name alone.
    parameters: Parameters = optional({})
    structure: Structure | None = optional()


class Rule(Strict):
    """Names a plug-in, such as an aggregator or a defence, with its parameters.

    The digests are of a user's own code, and of the file that each parameter names. An auditor needs the same files.
    """

    name: Text
    parameters: Parameters = {}
    source_sha256: Digest | None = None
    files_sha256: Annotated[dict[Text, Digest], Field(max_length=64)] = optional({})


class CohortRule(Rule):
    """The rule that samples each round's clients."""

    size: ClientCount
    seed: Digest
    #: The index of a defence that is not built in and draws the cohort in this rule's place.
    drawn_by: Annotated[int, Field(ge=0, lt=32)] | None = optional()


class ObjectiveRule(Rule):
    """Names the objective, with what a reader needs to know of it without running it."""

    targets: Targets
    metric: Text
    higher_is_better: bool


class Payloads(Strict):
    """The tensors that an algorithm sends beside the model, from the server and from each client."""

    server: Annotated[list[Tensor], Field(max_length=30_000)]
    client: Annotated[list[Tensor], Field(max_length=30_000)]


class SecureAggregation(Strict):
    """The terms of secure aggregation. No sum of fewer than `min_clients` updates is opened."""

    min_clients: Annotated[int, Field(ge=2, le=MAX_SUMMED)]
    groups: Annotated[int, Field(ge=1, le=MAX_GROUPS)]
    #: The largest change of one trained value that a sum can hold.
    clip: Annotated[float, Field(ge=2**-20, le=2**20)]
    #: A group's mean update that is longer than this is left out.
    max_norm: Annotated[Number, Field(gt=0)] | None
    max_attempts: Annotated[int, Field(ge=1, le=100)]


class StartFrom(Strict):
    """The file or the earlier run that a task starts from: its name, its digest, and that of the first global model."""

    name: Text
    sha256: Digest
    first_model_sha256: Digest


class Parent(Strict):
    """The global model of another task on this ledger, from which a task starts.

    With `without`, the task is a repair: its first global model closes that round again, without these clients.
    """

    task_id: Name
    round_id: RoundId
    sha256: Digest
    reason: Text
    without: Nodes | None = optional()


class FreshStart(FileRef):
    """A first model that was built anew, with the seed from which each silo can build it too."""

    seed: Digest


class Follows(Strict):
    """Names the consortium's task before this one, and every silo that has withdrawn so far, in node order.

    After a withdrawal, a task starts either from a `parent` or from `fresh`.
    """

    task_id: Name
    withdrawn: Nodes
    fresh: FreshStart | None = optional()
