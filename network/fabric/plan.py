"""What a network folder holds: the organisations, their nodes, and each node's port."""

import secrets
import socket
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel

from .basics import NetworkError

HOST = "127.0.0.1"
PLAN_FILE = "network.json"
CHANNEL = CHAINCODE = "fedwitness"
ORDERING = "ordering"

# Below the ports that systems hand to outgoing connections, so a stopped node finds its own still free.
_PORTS = range(20_000, 32_000)
_reservations: list[socket.socket] = []


class Organisation(BaseModel):
    """An organisation with one peer and one chaincode service. Its name is also its MSP id."""

    name: str
    peer_port: int
    chaincode_port: int

    @property
    def peer_address(self) -> str:
        return f"{HOST}:{self.peer_port}"


class Orderer(BaseModel):
    """One node of the Raft ordering service."""

    name: str
    port: int
    admin_port: int

    @property
    def address(self) -> str:
        return f"{HOST}:{self.port}"


class Plan(BaseModel):
    """The content of a network's network.json."""

    format: Literal[1] = 1
    programs: dict[str, str]
    #: If there are any, the peers and orderers run in containers of these, and not from `programs`.
    images: dict[str, str] = {}
    organisations: list[Organisation]
    orderers: list[Orderer]


def new_organisation(name: str) -> Organisation:
    return Organisation(name=name, peer_port=free_port(), chaincode_port=free_port())


def new_orderer(name: str) -> Orderer:
    return Orderer(name=name, port=free_port(), admin_port=free_port())


def free_port() -> int:
    """Pick a free TCP port. The same UDP port is held until this process ends, so that other networks skip it."""
    for _ in range(1000):
        port, reservation = secrets.choice(_PORTS), socket.socket(type=socket.SOCK_DGRAM)
        with suppress(OSError), socket.socket() as probe:
            reservation.bind((HOST, port))
            probe.bind((HOST, port))
            _reservations.append(reservation)
            return port
        reservation.close()
    raise NetworkError(f"there is no free port from {_PORTS.start} to {_PORTS.stop}")
