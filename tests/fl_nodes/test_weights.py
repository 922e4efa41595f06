import pickle

import numpy as np
import pytest

from fedwitness.chaincode.records import Tensor
from fedwitness.fl_nodes.exchange.store import ModelStore, file_digest
from fedwitness.fl_nodes.weights import UnusableModel, load_weights
from tests.support import history
from tests.support.history import model

TENSORS = [Tensor(**tensor) for tensor in history.TENSORS]


@pytest.fixture
def store(tmp_path):
    return ModelStore(tmp_path, "client-0")


def test_a_model_is_stored_under_its_digest_whatever_its_memory_layout(store):
    weights = model(1) | {"w": np.arange(6, dtype=np.float32).reshape(3, 2).T}
    stored = store.save(weights)
    assert [path.name for path in store.folder.iterdir()] == [f"{stored.sha256}.safetensors"]
    assert file_digest(store.path(stored.sha256)) == stored.sha256
    assert load_weights(store.path(stored.sha256), TENSORS)["w"].tolist() == [[0, 2, 4], [1, 3, 5]]


@pytest.mark.parametrize(
    ("weights", "reason"),
    [
        (model(np.nan), "non-finite"),
        (model(np.inf), "non-finite"),
        (model(0) | {"w": np.zeros((3, 2), np.float32)}, "wrong-shape"),
        (model(0) | {"more": np.zeros(1)}, "wrong-shape"),
        ({"w": model(0)["w"]}, "wrong-shape"),
        (model(0) | {"w": np.zeros((2, 3))}, "wrong-dtype"),
    ],
)
def test_an_unfit_model_is_refused_with_its_reason(store, weights, reason):
    with pytest.raises(UnusableModel) as caught:
        load_weights(store.path(store.save(weights).sha256), TENSORS)
    assert caught.value.reason == reason


@pytest.mark.parametrize("content", [b"", b"\xff" * 100, pickle.dumps(model(0))], ids=["empty", "noise", "pickle"])
def test_only_safetensors_are_read(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(UnusableModel) as caught:
        load_weights(tmp_path / "file", TENSORS)
    assert caught.value.reason == "unreadable"
