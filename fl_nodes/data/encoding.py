"""How a data set became a model's inputs and classes, in the form that a task declares."""

from fedwitness.chaincode import records

from .samples import DataSet


def encoding_of(data: DataSet) -> records.Encoding:
    words = [f"a vocabulary with the digest {records.digest_of(list(data.vocabulary))}"] if data.vocabulary else []
    return records.Encoding(
        classes=data.classes,
        meaning=[name[:256] for name in (*data.meaning, *words)],
        feature_mean=list(map(float, data.feature_mean)),
        feature_std=list(map(float, data.feature_std)),
    )
