"""Field types, limits and helpers that the records share. Every field is bounded."""

import hashlib
from collections.abc import Iterable
from typing import Annotated, Any, Final, Literal

import rfc8785
from pydantic import BaseModel, ConfigDict, Field

MAX_MEMBERS = 100_000
MAX_ROUNDS = 1_000_000
MAX_FEATURES = 200_000
MAX_SAMPLES = 10**10
# In one secure sum. The chance that a false sum has the right tag rests on this bound.
MAX_SUMMED = 1024
MAX_GROUPS = 1024
# For one file that did not arrive.
MAX_WITNESSES = 15
MAX_MODEL_BYTES = 4 * 2**30
# Canonical JSON writes a larger float as an integer that it then cannot read back.
MAX_NUMBER = 1e15
# The version of the built-in rules' arithmetic that new tasks declare. A task that declares none has version 1.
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
# Prefixes of the reasons for which a rule excludes a usable model. The rule's label follows the colon.
RULE_REASONS = ("filtered:", "precondition:")
RuleReason = Annotated[str, Field(pattern=r"^(filtered|precondition):[A-Za-z0-9._-]{1,70}$")]
SumFault = Literal["dropped-out", "withdrew", "bad-confirmation", "too-few-to-sum", "not-unmasked"]
Exclusion = (
    Literal["absent", "declined", "removed", "too-few-clients", MetadataFault, TransferFault, FileFault, SumFault]
    | RuleReason
)
# Exclusions for which the server does not claim to have read the client's answer.
UNREAD = ("absent", "removed")
# What a sample's `y` holds: a class, real numbers, a 0 or 1 for each label, or the next token at each place.
#: They are `unknown` where an app keeps its data to itself.
Targets = Literal["classes", "numbers", "labels", "tokens", "unknown"]
DeclineReason = Literal["by-choice", "unavailable", "record-refused", "too-large", TransferFault, FileFault]


def optional(default: Any = None) -> Any:
    """Declare a field that is left out while it has its default, so that earlier records keep their bytes."""
    return Field(default=default, exclude_if=lambda value: value == default)


class Strict(BaseModel):
    """An immutable model that refuses unknown fields, converts no types and allows only finite numbers."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)


class FileRef(Strict):
    """A safetensors file, which its holder serves by its digest."""

    sha256: Digest
    size: Annotated[int, Field(ge=1, le=MAX_MODEL_BYTES)]


def digest_of(value: Any) -> str:
    """Return the SHA-256 of the canonical JSON (RFC 8785) of `value`."""
    return hashlib.sha256(rfc8785.dumps(value)).hexdigest()


def weights_file(sha256: str) -> str:
    """Return the name of the model file with this digest."""
    return f"{sha256}.safetensors"


def in_node_order(node_ids: Iterable[str]) -> list[str]:
    """Sort node ids, shorter first, so that client-2 comes before client-10. Every sum runs in this order."""
    return sorted(node_ids, key=lambda node_id: (len(node_id), node_id))
