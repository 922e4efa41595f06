"""Taking in a file's pieces: into memory, into a store, and into a store that shares the holder's disk."""

import hashlib
import os
from functools import partial

import numpy as np
import pytest

from fedwitness.chaincode.records import FileRef
from fedwitness.fl_nodes.exchange.receiving import MemoryFile
from fedwitness.fl_nodes.exchange.store import ModelStore
from fedwitness.fl_nodes.weights import UnusableModel
from fedwitness.simulation.shared_store import SharedStore


@pytest.fixture
def content():
    return os.urandom(1000)


@pytest.fixture
def file(content):
    return FileRef(sha256=hashlib.sha256(content).hexdigest(), size=len(content))


def pieces(content, size, meanwhile=lambda: None):
    """`meanwhile` is called while the download waits for its third piece."""
    for number, start in enumerate(range(0, len(content), size)):
        if number == 2:
            meanwhile()
        yield content[start : start + size]


def altered(content, place):
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


def refuses(receive, given):
    with pytest.raises(UnusableModel) as caught:
        receive(given)
    assert caught.value.reason == "wrong-digest"


def test_downloads_of_one_file_share_its_memory_and_none_waits_for_another(content, file):
    slow, fast = MemoryFile(file), MemoryFile(file)
    slow.receive(pieces(content, 70, partial(fast.receive, pieces(content, 300))))
    assert slow.content == fast.content == content
    assert slow.content.readonly and np.shares_memory(slow.content, fast.content)


@pytest.mark.parametrize("place", [0, 139, 140, 999])
def test_an_altered_download_fails_alone_whichever_is_ahead(content, file, place):
    bad, behind, ahead = altered(content, place), MemoryFile(file), MemoryFile(file)
    behind.receive(pieces(content, 50, partial(refuses, MemoryFile(file).receive, pieces(bad, 300))))
    assert behind.content == content
    del behind
    refuses(MemoryFile(file).receive, pieces(bad, 70, partial(ahead.receive, pieces(content, 300))))
    refuses(MemoryFile(file).receive, pieces(bad, 300))
    assert ahead.content == content


@pytest.fixture
def stores(tmp_path, content, file):
    holder, server = ModelStore(tmp_path, "client-0"), SharedStore(tmp_path, "server", None)
    holder.receive(file, "anyone", pieces(content, 300))
    server.folder.mkdir(parents=True)
    return holder, server


def test_a_shared_store_links_to_the_holders_file_only_once_the_same_bytes_have_arrived(stores, content, file):
    holder, server = stores
    for bad in altered(content, 500), content[:600]:
        refuses(partial(server.receive, file, "client-0"), pieces(bad, 300))
        assert not list(server.folder.iterdir())
    server.receive(file, "client-0", pieces(content, 300))
    assert server.path(file.sha256).samefile(holder.path(file.sha256))


@pytest.mark.parametrize(
    "change", [partial(altered, place=700), lambda content: content[:600], lambda content: content + b"!", None]
)
def test_a_shared_store_keeps_what_arrived_if_the_holders_file_is_another(stores, content, file, change):
    holder, server = stores
    if change:
        holder.path(file.sha256).write_bytes(change(content))
    else:
        holder.path(file.sha256).unlink()
    server.receive(file, "client-0", pieces(content, 300))
    assert [path.read_bytes() for path in server.folder.iterdir()] == [content]
    assert server.path(file.sha256).exists()
