import pickle
import subprocess
import sys

import numpy as np
import pytest

from fedwitness.chaincode.records import Tensor
from fedwitness.fl_nodes.exchange.store import ModelStore, file_digest
from fedwitness.fl_nodes.weights import (
    UnusableModel,
    flatten,
    load_weights,
    numpy_dtype,
    unflatten,
    unflatten_update,
    update_of,
    weights_from_bytes,
    with_update,
)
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


HALF = [Tensor(name="w", shape=[2], dtype="bfloat16", buffer=False)]


def half(*values):
    return {"w": np.array(values, numpy_dtype("bfloat16"))}


def test_an_update_of_a_bfloat16_model_is_not_rounded():
    base, trained = half(2**-10, 1), half(1, 1)
    update = update_of(trained, base, HALF)
    assert update["w"].tolist() == unflatten_update(flatten(update, HALF), HALF)["w"].tolist() == [1 - 2**-10, 0]
    for rounded in with_update(base, update, trained, HALF), unflatten(flatten(update, HALF), HALF):
        assert rounded["w"].dtype == base["w"].dtype
    assert with_update(base, update, trained, HALF)["w"].tolist() == [1, 1]


def test_a_bfloat16_file_is_read_without_torch_and_only_then_costs_an_import(store):
    path = store.path(store.save(half(1.5, -3)).sha256)
    assert weights_from_bytes(path.read_bytes())["w"].tolist() == [1.5, -3]
    code = f"""if True:
        import sys
        from fedwitness.fl_nodes.weights import Tensor, load_weights
        assert "ml_dtypes" not in sys.modules
        assert load_weights(sys.argv[1], {HALF!r})["w"].tolist() == [1.5, -3] and "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code, path], check=True)
    with pytest.raises(UnusableModel, match="NaN"):
        load_weights(store.path(store.save(half(1, np.nan)).sha256), HALF)
