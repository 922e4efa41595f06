"""Valid inputs, spoilt at random. FUZZ_EXAMPLES=100000 makes a longer search."""

import json
import os
import random

import pytest

from tests.support.fuzzing import targets

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 1500))
ODD = [
    None,
    True,
    0,
    -1,
    1,
    2,
    2**53,
    2**64,
    10**30,
    0.5,
    -0.0,
    1e308,
    1e-320,
    "",
    "server",
    "client-1",
    "task",
    "global",
]
ODD += [
    "a" * 300,
    "\x00",
    "\ud800",
    "\U0010ffff",
    "../x",
    "~",
    "0" * 64,
    "AAAA",
    "9999-12-31T23:59:59-23:59",
    [],
    {},
    [[]],
    {"": {}},
]


def spoilt_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        start = rng.randrange(len(data) + 1)
        piece = slice(start, start + rng.choice([0, 1, 1, 1, 4, 50]))
        data[piece] = rng.choice([rng.randbytes(len(data[piece])), rng.randbytes(1), b"", 2 * data[piece]])
    return bytes(data)


def spoilt_value(value, rng):
    if not (isinstance(value, list | dict) and value) or rng.random() < 0.1:
        return rng.choice([*ODD, [value], [value, value]])
    copy = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del copy[key]
    else:
        copy[key] = spoilt_value(value[key], rng)
    return copy


@pytest.mark.parametrize("name", ["json-rpc", "record", "block", "header", "certificate", "preamble"])
@pytest.mark.filterwarnings("ignore")
def test_whatever_comes_is_accepted_or_refused(name, history, tmp_path):
    (valid, check), rng = targets(history, tmp_path / "ledger")[name], random.Random(0)
    for _ in range(EXAMPLES):
        data = rng.choice(valid)
        if data[:1] in b"[{" and rng.random() < 0.7:
            data = json.dumps(spoilt_value(json.loads(data), rng)).encode()
        else:
            data = spoilt_bytes(data, rng)
        check(data)
