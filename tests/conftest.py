import gc
import signal
import sys
from contextlib import ExitStack, closing, nullcontext

import pytest
from hypothesis import settings

import fedwitness
from fedwitness.ledger_gateway.client import Gateway, GatewayClient
from fedwitness.ledger_gateway.embedded.ledger import EmbeddedLedger, create_ledger
from fedwitness.ledger_gateway.fabric.ledger import FabricLedger
from fedwitness.ledger_gateway.service import gateway_server
from fedwitness.ledger_gateway.transport.addresses import address_of, listen_on_loopback
from fedwitness.ledger_gateway.transport.calling import Connections
from fedwitness.network.authority import Authority
from fedwitness.network.consortium import open_consortium
from tests.support import warm
from tests.support.fabric import running_network
from tests.support.history import History
from tests.support.running import SMALL

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and would hand that on to the runs that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
warm.use_for_children()


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="start each of the product's processes as a new interpreter")


def pytest_configure(config):
    config.addinivalue_line("markers", "cold: starts each of the product's processes as a new interpreter")
    if not hasattr(config, "workerinput"):  # The workers of xdist share their controller's servers.
        config.add_cleanup((stack := ExitStack()).close)
        stack.enter_context(warm.cold() if config.getoption("--cold") or sys.platform != "linux" else warm.session())


def pytest_collection_finish():
    gc.freeze()  # Or each full collection of garbage walks through PyTorch's modules and every test.


@pytest.fixture(autouse=True)
def cold_if_marked(request):
    with warm.cold() if request.node.get_closest_marker("cold") else nullcontext():
        yield


@pytest.fixture(scope="session")
def consortium(tmp_path_factory):
    """client-0 to client-2 are a `history`'s members. The others have good certificates, and no more."""
    return open_consortium(tmp_path_factory.mktemp("keys"), [f"client-{n}" for n in range(103)])


@pytest.fixture(scope="session")
def foreigner(tmp_path_factory):
    """Calls itself client-0, with a certificate from an authority outside the consortium."""
    folder = tmp_path_factory.mktemp("foreign")
    return Authority.create("org2", folder / "ca.org2.pem").enrol("client-0", folder / "client-0.pem")


@pytest.fixture(scope="session")
def fabric(tmp_path_factory):
    """A running network that tests share, so they must leave it as they found it."""
    with running_network(tmp_path_factory.mktemp("fabric")) as network:
        yield network.folder


@pytest.fixture(scope="session")
def fabric_ledger(fabric):
    with closing(FabricLedger(fabric.connection(fabric.plan.organisations[0]))) as opened:
        yield opened


@pytest.fixture
def ledger(tmp_path, consortium):
    create_ledger(tmp_path / "ledger", consortium.gateway, consortium.roots)
    with closing(EmbeddedLedger(tmp_path / "ledger", tmp_path / "addresses", consortium.gateway)) as opened:
        yield opened


@pytest.fixture
def history(ledger, consortium, tmp_path):
    return History(ledger, consortium, tmp_path / "nodes")


@pytest.fixture
def gateway(ledger, consortium):
    listener = listen_on_loopback()
    with gateway_server(listener, ledger, consortium.gateway, consortium.roots):
        key = consortium.gateway.identity.public_key
        yield Gateway(address_of(listener), key, ledger.ledger_id, consortium.roots)


@pytest.fixture
def connections():
    with closing(Connections()) as pool:
        yield pool


@pytest.fixture
def line(gateway, history, connections):
    return lambda node: GatewayClient(gateway, history.signers[node], connections)


@pytest.fixture
def run(tmp_path):
    """A small real run. Keyword arguments replace the scenario's top-level keys."""
    folders = iter([tmp_path / f"run-{n}" for n in range(10)])
    return lambda **keys: fedwitness.run(SMALL | keys, next(folders))


@pytest.fixture(scope="session")
def clean_run(tmp_path_factory):
    """In a new interpreter, so a test that expects its model also shows that a forked one computes the same."""
    with warm.cold():
        return fedwitness.run(SMALL, tmp_path_factory.mktemp("clean"))
