"""Describes a data set's features, outputs and scaling in the form that a task declares."""

import json
from collections.abc import Sequence

import numpy as np

from fedwitness.chaincode import records

from . import meaning
from .samples import DataError, DataSet

# The task is one transaction, which must fit a gateway's message and a block.
MAX_ENCODING_BYTES = 12 * 2**20


def encoding_of(data: DataSet) -> records.Encoding:
    """Describe the data for a task. `meaning` names the features, then the outputs, then remarks on spelling."""
    return records.Encoding(
        classes=data.classes,
        meaning=_phrases(data),
        feature_mean=list(map(float, data.feature_mean)),
        feature_std=list(map(float, data.feature_std)),
        target_mean=list(data.target_mean),
        target_std=list(data.target_std),
    )


def require_declarable(data: DataSet) -> None:
    """Raise `DataError` if a task could not hold this data's encoding."""
    phrases, scaling = _phrases(data), np.array([data.feature_mean, data.feature_std], np.float64)
    if (count := max(len(phrases), len(data.feature_mean))) > records.MAX_FEATURES:
        raise DataError("data", f"it has {count} features and classes, and a task holds {records.MAX_FEATURES} at most")
    for n in np.flatnonzero(~(np.abs(scaling) <= records.MAX_NUMBER).all(axis=0))[:1]:
        feature = phrases[n] if n < len(phrases) and not meaning.is_output(phrases[n]) else f"feature {n}"
        problem = f"the mean or deviation of {feature} is over {records.MAX_NUMBER:g}, which a task cannot hold"
        raise DataError("data", f"{problem}. Leave it out if it is an id or a time, or give it a larger unit.")
    if not (np.abs(target_scaling := [data.target_mean, data.target_std]) <= records.MAX_NUMBER).all():
        problem = f"the mean or deviation of the label is over {records.MAX_NUMBER:g}, which a task cannot hold"
        raise DataError("data", f"{problem}. Give it a larger unit.")
    if (size := len(json.dumps([phrases, scaling.tolist(), target_scaling]))) > MAX_ENCODING_BYTES:
        problem = f"the names and scaling of its features take {size} bytes, and a task holds {MAX_ENCODING_BYTES}"
        raise DataError("data", f"{problem}. Use fewer columns, or shorter names.")


def _phrases(data: DataSet) -> list[str]:
    phrases = list(data.meaning)
    if data.vocabulary and not any(map(meaning.is_vocabulary, phrases)):
        phrases.append(meaning.vocabulary(records.digest_of(list(data.vocabulary))))
    phrases += remarks(data.meaning[-data.classes :], data.class_names, data.missing_marks)
    return list(map(meaning.shortened, phrases))


def remarks(outputs: Sequence[str], class_names: Sequence[str], missing_marks: Sequence[str]) -> list[str]:
    """Return the phrases that say how a table writes its classes, if it has any, and a missing value."""
    spelled = enumerate(zip(outputs, class_names, strict=False))
    # A whole number is written without its ".0", unless a remark says otherwise.
    odd = ((n, name) for n, (phrase, name) in spelled if not phrase.removesuffix(".0").endswith(f" = {name}"))
    phrases = [f"class {n} is written {name}" for n, name in odd]
    return phrases + [f"a missing value is written {mark}" for mark in missing_marks]
