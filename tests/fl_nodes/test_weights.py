import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save

from fedwitness.chaincode.records import Tensor
from fedwitness.fl_nodes.exchange.store import ModelStore, file_digest
from fedwitness.fl_nodes.model_file import ModelFile, load_weights, view_weights, weights_from_bytes, weights_to_bytes
from fedwitness.fl_nodes.weights import (
    SAFETENSORS_DTYPES,
    UnusableModel,
    flatten,
    numpy_dtype,
    unflatten,
    unflatten_update,
    update_of,
    with_update,
)
from tests.support import history
from tests.support.history import model

TENSORS = [Tensor(**tensor) for tensor in history.TENSORS]


@pytest.fixture
def store(tmp_path):
    return ModelStore(tmp_path, "client-0")


@pytest.fixture(params=["whole", "in parts", "in memory"])
def read(request, tmp_path):
    """Each way to read a file's content."""

    def read(content, tensors=TENSORS):
        if request.param == "in memory":
            return view_weights(memoryview(content), tensors)
        (path := tmp_path / "file").write_bytes(content)
        return load_weights(path, tensors) if request.param == "whole" else ModelFile(path, tensors).checked().weights()

    return read


def of_every_dtype():
    names = ["b", "a", "B", 'é"\\\n\x7f', "\U0001f600", "\uffff"]
    shapes = [(3,), (), (0, 2), (2, 1, 2), (1,), (5,)]
    return {
        f"{name} {n}": np.arange(n, n + np.prod(shape)).reshape(shape).astype(numpy_dtype(dtype))
        for n, dtype in enumerate(SAFETENSORS_DTYPES)
        for name, shape in zip(names, shapes, strict=True)
    }


def test_a_file_has_the_bytes_that_safetensors_writes(store):
    others = {dtype: np.arange(3, dtype=dtype) for dtype in ("uint16", "uint32", "uint64", ">f4")}
    for weights in {}, model(1), of_every_dtype() | others:
        assert store.path(store.save(weights).sha256).read_bytes() == weights_to_bytes(weights) == save(weights)


@pytest.mark.parametrize("metadata", [None, {"by": "another program"}])
def test_any_sound_file_is_read(read, metadata):
    weights = of_every_dtype()
    tensors = [Tensor(name=n, shape=list(v.shape), dtype=v.dtype.name, buffer=False) for n, v in weights.items()]
    found = read(save(weights, metadata), tensors)
    assert list(found) == list(weights) and save(found) == save(weights)


def test_tensors_are_found_wherever_the_header_puts_them(read):
    weights = model(1, steps=5)
    steps = {"dtype": "I64", "shape": [], "data_offsets": [24, 32]}
    header = json.dumps({"steps": steps, "w": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}}).encode()
    content = len(header).to_bytes(8, "little") + header + weights["w"].tobytes() + weights["steps"].tobytes()
    assert save(read(content)) == save(weights)


def test_a_part_of_a_file_is_that_part_of_its_vector(store):
    weights = {"z": np.arange(4, dtype=np.float16), "steps": np.array(7), "a": model(9)["w"]}
    tensors = [Tensor(name=n, shape=list(v.shape), dtype=v.dtype.name, buffer=n == "steps") for n, v in weights.items()]
    file, whole = store.open(store.save(weights).sha256, "client-0", tensors), [0, 1, 2, 3, *range(9, 15)]
    assert file.buffers() == {"steps": 7}
    for part in slice(None), slice(1, 3), slice(3, 7), slice(4, 10):
        assert file.vector(part).tolist() == flatten(weights, tensors, part).tolist() == whole[part]


def test_a_file_that_is_cut_while_it_is_in_use_is_refused(store):
    file = store.open(sha256 := store.save(model(1)).sha256, "client-0", TENSORS)
    store.path(sha256).write_bytes(weights_to_bytes(model(1))[:-1])
    with pytest.raises(UnusableModel, match="cut short"):
        file.vector()


def test_a_staged_file_gets_its_name_only_when_it_is_synced(store):
    path = store.path(store.stage(model(1)).sha256)
    assert not path.exists()
    store.sync()
    assert list(store.folder.iterdir()) == [path]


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
def test_an_unfit_model_is_refused_with_its_reason(read, weights, reason):
    with pytest.raises(UnusableModel) as caught:
        read(save(weights))
    assert caught.value.reason == reason


def test_a_fault_in_the_last_value_of_a_long_tensor_is_found(read):
    tensors = [Tensor(name="var", shape=[200_000], dtype="float32", buffer=True, nonnegative=True)]
    for value, problem in (np.nan, "NaN"), (-1, "negative"):
        with pytest.raises(UnusableModel, match=problem):
            read(save({"var": np.float32([*[0] * 199_999, value])}), tensors)


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff" * 100, pickle.dumps(model(0)), save(model(0))[:-1], save(model(0)) + b"!"],
    ids=["empty", "noise", "pickle", "short", "long"],
)
def test_only_safetensors_are_read(read, content):
    with pytest.raises(UnusableModel) as caught:
        read(content)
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
        from fedwitness.fl_nodes.model_file import load_weights
        from fedwitness.fl_nodes.weights import Tensor
        assert "ml_dtypes" not in sys.modules
        assert load_weights(sys.argv[1], {HALF!r})["w"].tolist() == [1.5, -3] and "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code, path], check=True)
    with pytest.raises(UnusableModel, match="NaN"):
        load_weights(store.path(store.save(half(1, np.nan)).sha256), HALF)
