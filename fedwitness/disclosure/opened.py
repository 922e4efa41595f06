"""Checks that a disclosure's samples are those of its openings."""

from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import ValidationError

from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.model_file import digest_of_weights

from ..errors import InputError
from ..experiment.commitments import Opening, as_arrays, digest_of_opening, vocabulary_digest
from .file import DisclosureFile, Header


@dataclass(frozen=True)
class Opened:
    """A commitment, with all that it hid. Whether a ledger holds it is yet to be seen."""

    sha256: str
    opening: Opening
    samples: tuple[Samples, Samples]
    header: Header


def opened_by(file: DisclosureFile) -> Iterator[Opened]:
    """Yield the commitments that the file opens. Raises `InputError` if its parts do not fit each other."""
    samples, header = file.samples(), file.header
    held = digest_of_weights(as_arrays(*samples)), len(samples[0]), vocabulary_digest(header.vocabulary), header.node_id
    for text in header.openings:
        try:
            opening = Opening.model_validate_json(text)
        except ValidationError:
            raise InputError(f"{file.path} is damaged, or is of a later release: an opening cannot be read") from None
        if held != (opening.samples_sha256, opening.num_samples, opening.setup.vocabulary_sha256, opening.node_id):
            raise InputError(f"{file.path} was changed after it was written: it does not hold what it opens")
        yield Opened(digest_of_opening(text), opening, samples, header)
