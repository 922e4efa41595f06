"""Writes each node's keys and settings. Every listener is on loopback with TLS, and no node is given Docker."""

import json
from pathlib import Path
from typing import Any

from ..authority import Authority, pem_halves, write_secret
from .package import write_package
from .plan import HOST, ORDERING, Orderer, Organisation

ROLES = ("client", "peer", "admin", "orderer")

# The least that Fabric asks of an external builder, for a chaincode that runs as a service.
_BUILDER = {
    "detect": """grep -q '"type": *"ccaas"' "$2/metadata.json\"""",
    "build": 'cp "$1/connection.json" "$3/"',
    "release": 'mkdir -p "$2/chaincode/server" && cp "$1/connection.json" "$2/chaincode/server/"',
}
_SOFTWARE_KEYS = {"Default": "SW", "SW": {"Hash": "SHA2", "Security": 256}}


def write_organisation(folder: Path, organisation: Organisation) -> None:
    """Write an organisation's authority, identities, peer settings and chaincode package."""
    authority = Authority.create(organisation.name, folder / "ca.pem")
    _write_identity(folder / "admin", authority, "admin")
    _write_identity(folder / "gateway", authority, "client")
    _write_identity(folder / "peer", authority, "peer")
    write_secret(folder / "peer" / "core.yaml", json.dumps(_peer_settings(organisation), indent=2).encode())
    for name, command in _BUILDER.items():
        script = folder / "peer" / "builder" / "bin" / name
        write_secret(script, f"#!/bin/sh\n{command}\n".encode())
        script.chmod(0o700)
    write_package(folder / "chaincode", f"{HOST}:{organisation.chaincode_port}")


def write_ordering(folder: Path, orderers: list[Orderer]) -> None:
    """Write the ordering service's authority, and each orderer's identity and settings."""
    authority = Authority.create(ORDERING, folder / "ca.pem")
    _write_identity(folder / "admin", authority, "admin")
    for orderer in orderers:
        _write_identity(folder / orderer.name, authority, "orderer")
        write_secret(folder / orderer.name / "orderer.yaml", json.dumps(_orderer_settings(orderer), indent=2).encode())


def _write_identity(folder: Path, authority: Authority, role: str) -> None:
    """Write an MSP folder. Its one certificate serves for TLS too."""
    signer = authority.enrol(f"{folder.name}.{authority.organisation}", folder / "both.pem", unit=role, host=HOST)
    key, certificate = pem_halves(signer)
    signer.path.unlink()
    units = {f"{name.title()}OUIdentifier": {"OrganizationalUnitIdentifier": name} for name in ROLES}
    for name, content in {
        "keystore/key.pem": key,
        "signcerts/cert.pem": certificate,
        "cacerts/ca.pem": authority.pem,
        "tlscacerts/ca.pem": authority.pem,
        "config.yaml": json.dumps({"NodeOUs": {"Enable": True, **units}}, indent=2).encode(),
    }.items():
        write_secret(folder / "msp" / name, content)


_KEY, _CERTIFICATE, _ROOT = "msp/keystore/key.pem", "msp/signcerts/cert.pem", "msp/tlscacerts/ca.pem"


def _peer_settings(organisation: Organisation) -> dict[str, Any]:
    address = organisation.peer_address
    tls = {"enabled": True, "cert": {"file": _CERTIFICATE}, "key": {"file": _KEY}}
    return {
        "peer": {
            "id": f"peer.{organisation.name}",
            "networkId": "fedwitness",
            "listenAddress": address,
            "address": address,
            "chaincodeListenAddress": f"{HOST}:0",
            "localMspId": organisation.name,
            "localMspType": "bccsp",
            "mspConfigPath": "msp",
            "fileSystemPath": "data",
            "BCCSP": _SOFTWARE_KEYS,
            "tls": tls | {"rootcert": {"file": _ROOT}},
            "authentication": {"timewindow": "15m"},
            "gateway": {
                "enabled": True,
                "endorsementTimeout": "10s",
                "broadcastTimeout": "5s",
                "dialTimeout": "1s",
            },
            "discovery": {
                "enabled": True,
                "authCacheEnabled": True,
                "authCacheMaxSize": 1000,
                "authCachePurgeRetentionRatio": 0.75,
            },
            "deliveryclient": {"blockGossipEnabled": False, "reConnectBackoffThreshold": "500ms"},
            # With Fabric's own timers, the peers of a new network take some 25 s to find each other.
            "gossip": {
                "bootstrap": address,
                "externalEndpoint": address,
                "orgLeader": True,
                "useLeaderElection": False,
                "pullInterval": "500ms",
                "requestStateInfoInterval": "500ms",
                "publishStateInfoInterval": "500ms",
                "digestWaitTime": "50ms",
                "requestWaitTime": "100ms",
                "responseWaitTime": "150ms",
                "aliveTimeInterval": "1s",
                "aliveExpirationTimeout": "10s",
                "reconnectInterval": "500ms",
                "dialTimeout": "1s",
                "state": {"enabled": False},
                "pvtData": {
                    "pullRetryThreshold": "5s",
                    "pushAckTimeout": "1s",
                    "reconciliationEnabled": True,
                    "reconcileSleepInterval": "2s",
                },
            },
            "handlers": {
                "authFilters": [{"name": "DefaultAuth"}, {"name": "ExpirationCheck"}],
                "decorators": [{"name": "DefaultDecorator"}],
                "endorsers": {"escc": {"name": "DefaultEndorsement"}},
                "validators": {"vscc": {"name": "DefaultValidation"}},
            },
        },
        "chaincode": {
            "externalBuilders": [{"name": "service", "path": "builder"}],
            "installTimeout": "60s",
            "startuptimeout": "10s",
            "executetimeout": "30s",
            "mode": "net",
            "system": dict.fromkeys(["_lifecycle", "cscc", "lscc", "qscc"], "enable"),
            "runtimeParams": {
                "useWriteBatch": True,
                "maxSizeWriteBatch": 1000,
                "useGetMultipleKeys": True,
                "maxSizeGetMultipleKeys": 1000,
            },
        },
        "ledger": {
            "state": {"stateDatabase": "goleveldb", "totalQueryLimit": 1_000_000},
            "history": {"enableHistoryDatabase": False},
        },
        "operations": {
            "listenAddress": f"{HOST}:0",
            "tls": tls | {"clientAuthRequired": True, "clientRootCAs": {"files": [_ROOT]}},
        },
        "metrics": {"provider": "disabled"},
    }


def _orderer_settings(orderer: Orderer) -> dict[str, Any]:
    tls = {"Enabled": True, "PrivateKey": _KEY, "Certificate": _CERTIFICATE, "RootCAs": [_ROOT]}
    mutual = tls | {"ClientAuthRequired": True, "ClientRootCAs": [_ROOT]}
    return {
        "General": {
            "ListenAddress": HOST,
            "ListenPort": orderer.port,
            "TLS": tls,
            "Cluster": {"ClientCertificate": _CERTIFICATE, "ClientPrivateKey": _KEY},
            "BootstrapMethod": "none",
            "LocalMSPDir": "msp",
            "LocalMSPID": ORDERING,
            "BCCSP": _SOFTWARE_KEYS,
        },
        "FileLedger": {"Location": "data/ledger"},
        "Consensus": {"WALDir": "data/wal", "SnapDir": "data/snapshots"},
        "Admin": {"ListenAddress": f"{HOST}:{orderer.admin_port}", "TLS": mutual},
        "Operations": {"ListenAddress": f"{HOST}:0", "TLS": mutual},
        "Metrics": {"Provider": "disabled"},
        "ChannelParticipation": {"Enabled": True, "MaxRequestBodySize": "10 MB"},
    }
