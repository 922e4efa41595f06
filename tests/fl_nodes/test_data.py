import functools
import gzip
import hashlib
import http.server
import shutil
import struct
import threading
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedwitness.fl_nodes.data.download import download_once
from fedwitness.fl_nodes.data.partitions import Dirichlet, Iid, Natural, Shards, TargetClass
from fedwitness.fl_nodes.data.samples import DataError, DataSet, Samples
from fedwitness.fl_nodes.data.sets.mnist import FILES, Mnist
from fedwitness.fl_nodes.data.sets.mnist import SAMPLE_FOLDER as SAMPLE
from fedwitness.fl_nodes.data.sets.registry import DATA_SETS
from fedwitness.fl_nodes.data.sharing import set_aside, share_out
from tests.support.running import FASHION_MNIST, MNIST, needs_fashion_mnist, needs_mnist


def load(name, folder=SAMPLE):
    return DATA_SETS[name]().shape(folder)


@pytest.fixture(scope="module")
def sample():
    return load("mnist-sample")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "files")


def test_the_sample_is_small_balanced_and_credited(sample):
    assert sum(path.stat().st_size for path in SAMPLE.iterdir()) <= 2_000_000
    assert np.bincount(sample.train.y).tolist() == [800] * 10
    assert np.bincount(sample.test.y).tolist() == [200] * 10
    assert "LeCun" in (SAMPLE / "NOTICE.txt").read_text()


@needs_mnist
def test_the_sample_is_real_mnist_with_its_splits_kept_apart(sample):
    full = load("mnist", MNIST)
    for part, whole in (sample.train, full.train), (sample.test, full.test):
        known = {(image.tobytes(), label) for image, label in zip(whole.x, whole.y, strict=True)}
        assert all((image.tobytes(), label) in known for image, label in zip(part.x, part.y, strict=True))
    assert [hashlib.md5((MNIST / name).read_bytes()).hexdigest() for name in FILES] == [*DATA_SETS["mnist"].md5s]


@pytest.mark.parametrize(
    ("name", "path"),
    [
        pytest.param("mnist", MNIST, marks=needs_mnist),
        pytest.param("fashion-mnist", FASHION_MNIST, marks=needs_fashion_mnist),
    ],
)
def test_the_full_sets_load_and_are_not_taken_for_each_other(name, path):
    data = load(name, path)
    assert data.train.x.shape == (60_000, 1, 28, 28) and len(data.test) == 10_000
    assert data.train.x.mean() == pytest.approx(data.mean[0], abs=0.01)
    with pytest.raises(DataError, match=f"holds {name}, not"):
        load("mnist" if name != "mnist" else "fashion-mnist", path)


@pytest.mark.parametrize("dotted", [False, True])
def test_unpacked_files_give_the_same_data(sample, folder, dotted):
    for name in FILES:
        plain = name[:-3].replace("-idx", ".idx") if dotted else name[:-3]
        (folder / plain).write_bytes(gzip.decompress((folder / name).read_bytes()))
        (folder / name).unlink()
    assert load("mnist-sample", folder).digest() == sample.digest()


def test_a_file_packed_in_several_members_gives_the_same_data(sample, folder):
    plain = gzip.decompress((file := folder / FILES[0]).read_bytes())
    file.write_bytes(gzip.compress(plain[:9]) + gzip.compress(plain[9:], 0) + bytes(512))
    assert load("mnist-sample", folder).digest() == sample.digest()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>Not found</html>", "cannot read"),
        ((SAMPLE / FILES[0]).read_bytes()[:5000], "cannot read"),
        ((SAMPLE / FILES[1]).read_bytes(), "not an IDX file"),
        ((SAMPLE / FILES[2]).read_bytes(), r"not \(8000, 28, 28\)"),
        (gzip.compress(struct.pack(">4I", 0x803, 2**31, 28, 28)), "are allowed"),
        (gzip.compress(struct.pack(">4I", 0x803, 9, 28, 28)), "does not hold"),
        (gzip.compress(struct.pack(">4I", 0x803, 1, 28, 28) + bytes(10**6)), "does not hold"),
        ((SAMPLE / FILES[0]).read_bytes()[:-8] + bytes(8), "incorrect data check"),
    ],
    ids=["html", "cut", "labels", "other-split", "huge", "short", "long", "checksum"],
)
def test_a_bad_file_is_named(folder, content, message):
    (folder / FILES[0]).write_bytes(content)
    with pytest.raises(DataError, match=message) as caught:
        load("mnist-sample", folder)
    assert FILES[0] in str(caught.value)


@pytest.fixture
def mirror(folder, tmp_path, monkeypatch):
    """The sample as a download from a server of the test's own, and the list of requests that it got."""
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    monkeypatch.setenv("FEDWITNESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    md5s = tuple(hashlib.md5((folder / name).read_bytes()).hexdigest() for name in FILES)
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        attributes = {"name": "mnist-sample", "url": f"http://127.0.0.1:{server.server_port}/", "md5s": md5s}
        source = type("Mirror", (Mnist,), attributes)()
        yield lambda progress=print: source.shape(source.fetch(progress)), requests
        server.shutdown()


def test_files_are_downloaded_once_and_again_if_damaged(mirror, sample, tmp_path):
    (remote, requests), progress = mirror, []
    assert remote(lambda *step: progress.append(step)).digest() == sample.digest()
    assert progress[-1] == (FILES[3], *[(SAMPLE / FILES[3]).stat().st_size] * 2)
    remote()
    assert len(requests) == 4
    (tmp_path / "cache" / "mnist-sample" / FILES[1]).write_bytes(b"damaged")
    assert remote().digest() == sample.digest()
    assert requests[4:] == [f"/{FILES[1]}"]


def test_a_wrong_or_failed_download_leaves_nothing(mirror, folder, tmp_path):
    (folder / FILES[0]).write_bytes(b"something else")
    with pytest.raises(DataError, match="has MD5"):
        mirror[0]()
    (folder / FILES[0]).unlink()
    with pytest.raises(DataError, match=r"cannot download.*404"):
        mirror[0]()
    assert list((tmp_path / "cache" / "mnist-sample").iterdir()) == []


@pytest.mark.parametrize("is_over_quota", [False, True])
def test_google_drives_confirmation_page_is_answered(tmp_path, monkeypatch, is_over_quota):
    content = gzip.compress(b"rows")
    page = """<form action="/search"><input type="hidden" name="q" value="1"></form>
        <form id="download-form" action="/download" method="get"><input type="submit" value="Download anyway"/>
        <input type="hidden" name="id" value="0B"><input type="hidden" name="confirm" value="t"></form>"""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            is_file = (self.path, self.headers["Cookie"], is_over_quota) == ("/download?id=0B&confirm=t", "a=b", False)
            self.send_response(200)
            self.send_header("Set-Cookie", "a=b")
            self.send_header(*(("Content-Encoding", "gzip") if is_file else ("Content-Type", "text/html")))
            self.end_headers()
            self.wfile.write(content if is_file else page.encode())

    monkeypatch.setenv("no_proxy", "*")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url, target = f"http://127.0.0.1:{server.server_port}/uc?id=0B", tmp_path / "set.gz"
        with pytest.raises(DataError, match="a web page in place of the file") if is_over_quota else nullcontext():
            download_once(url, hashlib.md5(content).hexdigest(), target, print)
        server.shutdown()
    assert [file.read_bytes() for file in tmp_path.iterdir()] == ([] if is_over_quota else [content])


@given(
    partition=st.just(Iid()) | st.sampled_from([1e-6, 0.001, 0.5, 1000.0]).map(Dirichlet),
    clients=st.integers(1, 100),
    each=st.none() | st.integers(1, 80),
    seed=st.integers(0, 2**32),
)
def test_every_client_has_data_and_no_sample_is_shared(sample, partition, clients, each, seed):
    shares = share_out(sample, partition, clients, each, np.random.default_rng(seed))
    train, test = (np.concatenate([getattr(share, split) for share in shares]) for split in ("train", "test"))
    assert len(set(train)) == len(train) == (each * clients if each else 8000)
    assert len(set(test)) == len(test) == 200 * len(set(sample.train.y[train]))
    for share in shares:
        assert len(share.train) == each if each else len(share.train) > 0
        assert set(sample.test.y[share.test]) <= set(sample.train.y[share.train])


@pytest.mark.parametrize("each", [None, 40])
def test_alpha_sets_the_skew(sample, each):
    def top_class_share(alpha):
        shares = share_out(sample, Dirichlet(alpha), 100, each, np.random.default_rng(0))
        return np.mean([np.bincount(sample.train.y[s.train]).max() / len(s.train) for s in shares])

    assert top_class_share(0.001) > 0.9 > 0.5 > top_class_share(0.5) > 0.3 > 0.2 > top_class_share(1000)


def test_too_little_data_is_one_message(sample):
    with pytest.raises(DataError, match="need 8100 training samples; there are 8000"):
        share_out(sample, Iid(), 100, 81, np.random.default_rng(0))


def test_shards_give_each_client_few_classes(sample):
    shares = share_out(sample, Shards(2), 20, None, np.random.default_rng(0))
    assert {len(share.train) for share in shares} == {400} and len(
        set(np.concatenate([s.train for s in shares]))
    ) == 8000
    assert max(len(set(sample.train.y[share.train])) for share in shares) == 2


def test_a_natural_client_is_one_group_in_both_splits():
    train, test = (Samples(np.zeros((len(g), 1)), np.arange(len(g)) % 2, np.array(list(g))) for g in ("abcabca", "ccb"))
    shares = share_out(DataSet(train, test, 2), Natural(), 3, 2, np.random.default_rng(0))
    assert [("".join(train.groups[s.train]), "".join(test.groups[s.test])) for s in shares] == [
        ("aa", ""),
        ("bb", "b"),
        ("cc", "cc"),
    ]
    with pytest.raises(DataError, match="3 groups"):
        share_out(DataSet(train, test, 2), Natural(), 4, None, np.random.default_rng(0))


def test_only_holders_and_their_copies_have_the_target_class(sample):
    shares = share_out(sample, TargetClass(target=3, holders=4, share=0.6, copies=2), 10, 100, np.random.default_rng(0))
    held = [share.train[sample.train.y[share.train] == 3].tolist() for share in shares]
    assert list(map(len, held)) == [60] * 6 + [0] * 4 and held[4:6] == held[:2]
    assert sum(held[:4], []) == np.flatnonzero(sample.train.y == 3)[:240].tolist()  # noqa: RUF017
    assert all(91 <= len(share.train) <= 100 for share in shares)


@pytest.mark.parametrize("each", [None, 100])
def test_the_servers_root_samples_belong_to_no_client(sample, each):
    before = share_out(sample, Iid(), 4, each, np.random.default_rng(0))
    root, after = set_aside(before, 8000, 100, np.random.default_rng(0))
    held = np.concatenate([share.train for share in after])
    assert len(root) == 100 and not set(root) & set(held) and len(held) == (400 if each else 7900)
