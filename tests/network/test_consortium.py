from datetime import UTC, datetime, timedelta

import pytest

from fedwitness.chaincode.refusal import Refusal
from fedwitness.network.consortium import open_consortium


def test_each_organisation_certifies_its_own_nodes(tmp_path):
    consortium = open_consortium(tmp_path, ["client-0", "client-1", "client-2"])
    signers = [consortium.server, *consortium.clients.values()]
    roots = [root.subject for root in consortium.roots.certificates]
    assert [roots.index(signer.identity.certificate.issuer) for signer in signers] == [0, 1, 2, 1]
    assert len({signer.identity.public_key for signer in signers}) == 4
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*.pem")} == {0o600}


def test_a_certificate_counts_only_from_a_root_and_within_its_dates(consortium, foreigner):
    now = datetime.now(UTC)
    consortium.roots.require_issued(consortium.server.identity, now)
    with pytest.raises(Refusal, match="no organisation issued"):
        consortium.roots.require_issued(foreigner.identity, now)
    with pytest.raises(Refusal, match="has expired"):
        consortium.roots.require_issued(consortium.server.identity, now + timedelta(days=4000))
