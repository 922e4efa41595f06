"""A certificate that is not yet valid, or has expired, is named as a matter of clocks.

No clock is changed here. Certificates are issued with other dates, which is the same to whoever checks them.
"""

from contextlib import closing, contextmanager
from datetime import timedelta

import pytest

from fedwitness.chaincode.refusal import Refusal
from fedwitness.deployment.admission import Enrolment
from fedwitness.deployment.config import CONFIGS, ServerConfig
from fedwitness.deployment.owner import Owner
from fedwitness.ledger_gateway.client import GatewayClient, TransientError
from fedwitness.ledger_gateway.service import gateway_server
from fedwitness.ledger_gateway.transport.addresses import listen_on
from fedwitness.network import authority
from tests.support.running import cli
from tests.support.silos import Consortium

DATES = {
    "is not valid before": ("_CLOCK_SKEW", timedelta(days=-3)),
    "has expired": ("LIFETIME", timedelta(hours=-1)),
}
either_way = pytest.mark.parametrize("fault", DATES)


@contextmanager
def issuing_one_that(fault):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(authority, *DATES[fault])
        yield


@pytest.fixture
def silos(tmp_path):
    with closing(Consortium(tmp_path)) as consortium:
        consortium.gateway.configure()
        consortium.serving()
        yield consortium


def owner_of(silos):
    return Owner(ServerConfig.read(silos.server.config))


def request_of(silo):
    return Enrolment(CONFIGS[silo.role].read(silo.config)).request_file


@either_way
def test_a_gateway_with_such_an_admission_starts_no_ledger(silos, fault):
    owner = owner_of(silos)
    with issuing_one_that(fault):
        owner.admit([request_of(silos.gateway)])
    said = cli("serve", "gateway", silos.gateway.config, code=2).stderr
    assert f"the certificate of 'gateway' {fault}" in said and "this host's clock says" in said
    assert not (silos.gateway.state / "ledger").exists()


def test_an_owner_whose_clock_went_back_admits_nobody(silos):
    with issuing_one_that("is not valid before"):
        owner_of(silos)
    assert (
        "this host's clock says" in cli("silo", "admit", silos.server.config, request_of(silos.gateway), code=2).stderr
    )


def test_a_client_does_not_take_its_gateway_for_a_stranger(silos, ledger, tmp_path):
    owner = owner_of(silos)
    with issuing_one_that("is not valid before"):
        issuer = authority.Authority(silos.server.state / "private/owner/authority.pem")
        signer = issuer.enrol("gateway", tmp_path / "early.pem", unit="gateway")
    owner.admit([request_of(client := silos.client("one"))])
    with gateway_server(listen_on(silos.gateway.address), ledger, signer, owner.roots):
        client.start().ends(2)
    assert "Error: cannot use the gateway" in client.log and "this host's clock says" in client.log


@either_way
def test_both_ends_learn_why_a_caller_is_turned_away(gateway, consortium, connections, tmp_path, caplog, fault):
    with issuing_one_that(fault):
        caller = authority.Authority(consortium.server.path.with_name("ca.org1.pem")).enrol("x", tmp_path / "x.pem")
    with pytest.raises(TransientError, match=r"certificate for expired or not yet valid\. Check its clock"):
        GatewayClient(gateway, caller, connections).call("ledgerInfo")
    assert f"the certificate of 'x' {fault}" in caplog.text


def test_the_ledger_names_its_clock(history, consortium, tmp_path):
    with issuing_one_that("is not valid before"):
        early = authority.Authority(consortium.server.path.with_name("ca.org1.pem")).enrol("server", tmp_path / "s.pem")
    with pytest.raises(Refusal, match="but the gateway's clock says"):
        history.send("server", "taskCreate", history.task_fields(), signer=early)
