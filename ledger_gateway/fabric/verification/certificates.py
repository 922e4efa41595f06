"""Validates a certificate's chain within an MSP, by the rules of Fabric's package `msp` and Go's `crypto/x509`."""

from collections.abc import Sequence
from datetime import timedelta
from typing import TypeVar

from cryptography import x509
from cryptography.x509.oid import ExtendedKeyUsageOID, ExtensionOID

from ...identity import has_issued

Chain = list[x509.Certificate]
Extension = TypeVar("Extension", bound=x509.ExtensionType)

_MAX_PATHS = 100
_MAY_BE_CRITICAL = (
    x509.BasicConstraints,
    x509.CertificatePolicies,
    x509.CRLDistributionPoints,
    x509.ExtendedKeyUsage,
    x509.InhibitAnyPolicy,
    x509.KeyUsage,
    x509.NameConstraints,
    x509.PolicyConstraints,
    x509.SubjectAlternativeName,
)
_POLICY_MAPPINGS = ExtensionOID.POLICY_MAPPINGS
# Fabric names no purpose, so Go asks for a TLS server's.
_PURPOSES = {ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.ANY_EXTENDED_KEY_USAGE}


def load_certificates(pems: Sequence[bytes]) -> list[x509.Certificate]:
    """Parse PEM certificates, and drop duplicates by content: anyone can turn an ECDSA signature into a second."""
    return list({c.tbs_certificate_bytes: c for c in map(x509.load_pem_x509_certificate, pems)}.values())


class Authorities:
    """The root and intermediate authorities of one MSP, and their revocation lists."""

    def __init__(self, roots: Sequence[bytes], intermediates: Sequence[bytes], revocations: Sequence[bytes]) -> None:
        self._roots = load_certificates(roots)
        self._intermediates = load_certificates(intermediates)
        self._revocations = [x509.load_pem_x509_crl(pem) for pem in revocations]
        self._parents = {parent for one in self._intermediates for parent in self._only_chain(one)[1:]}

    def issuer_of(self, certificate: x509.Certificate) -> x509.Certificate | None:
        """Return the authority that issued an identity's certificate, or None if Fabric would reject it."""
        constraints = _extension(certificate, x509.BasicConstraints)
        if (constraints and constraints.ca) or len(chain := self._only_chain(certificate)) < 2:
            return None
        # An authority that has intermediates below it may not issue identities itself.
        if chain[1] in self._parents or any(_is_revoked_by(crl, chain[1], certificate) for crl in self._revocations):
            return None
        return chain[1]

    def _only_chain(self, certificate: x509.Certificate) -> Chain:
        """Return the chain from `certificate` to a root. It is empty if there is no valid one, or more than one."""
        if any(root.tbs_certificate_bytes == certificate.tbs_certificate_bytes for root in self._roots):
            return [certificate]
        chains: list[Chain] = []
        paths = [[certificate]]
        for path in paths:
            if len(paths) > _MAX_PATHS:
                return []
            chains += [[*path, root] for root in self._roots if _extends(root, path)]
            paths += [[*path, one] for one in self._intermediates if _extends(one, path)]
        valid = [chain for chain in chains if all(_is_usable(link, certificate) for link in chain)]
        return valid[0] if len(valid) == 1 else []


def _extends(authority: x509.Certificate, path: Chain) -> bool:
    if not has_issued(authority, path[-1]):
        return False
    if any((link.subject, link.public_key()) == (authority.subject, authority.public_key()) for link in path):
        return False
    usage, constraints = _extension(authority, x509.KeyUsage), _extension(authority, x509.BasicConstraints)
    if not constraints or not constraints.ca or (usage and not usage.key_cert_sign):
        return False
    return constraints.path_length is None or len(path) - 1 <= constraints.path_length


def _is_usable(link: x509.Certificate, first: x509.Certificate) -> bool:
    """Whether a link of a chain is valid. Fabric checks it as of one second after `first` began, not by the clock."""
    start, second = first.not_valid_before_utc, timedelta(seconds=1)
    purposes = _extension(link, x509.ExtendedKeyUsage)
    return (
        link.not_valid_before_utc - start <= second <= link.not_valid_after_utc - start
        and (not purposes or not _PURPOSES.isdisjoint(purposes))
        and all(
            isinstance(e.value, _MAY_BE_CRITICAL) or e.oid == _POLICY_MAPPINGS for e in link.extensions if e.critical
        )
    )


def _is_revoked_by(
    crl: x509.CertificateRevocationList, issuer: x509.Certificate, certificate: x509.Certificate
) -> bool:
    """Whether a revocation list rejects `certificate`.

    A list counts for the issuer whose key it names. One that names none makes Fabric reject every identity.
    """
    if (named := _extension(crl, x509.AuthorityKeyIdentifier)) is None:
        return True
    own = _extension(issuer, x509.SubjectKeyIdentifier)
    return bool(
        own
        and named.key_identifier == own.digest
        and crl.get_revoked_certificate_by_serial_number(certificate.serial_number) is not None
        and crl.is_signature_valid(issuer.public_key())  # type: ignore[arg-type]
    )


def _extension(signed: x509.Certificate | x509.CertificateRevocationList, kind: type[Extension]) -> Extension | None:
    return next((e.value for e in signed.extensions if isinstance(e.value, kind)), None)
