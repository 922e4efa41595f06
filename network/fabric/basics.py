"""A network's defaults, limits and errors. It imports next to nothing, since every command's help reads it."""

from pathlib import Path

VERSION = "3.1.4"
DEFAULT_FOLDER = Path("fabric-network")
MAX_ORGANISATIONS = 20
MAX_ORDERERS = 9


class NetworkError(Exception):
    """The network could not be started or changed. The message says why."""


class BadNetwork(NetworkError):
    """What was asked for cannot be done as asked, and nothing was changed."""
