"""Opens the EVM node and the account that the user named. Needs the extra `evm`."""

import json
import os
from pathlib import Path
from typing import Any, cast

from eth_account import Account
from eth_account.signers.local import LocalAccount

from fedwitness.ledger_gateway.evm import EvmChain, EvmError

from ..errors import InputError
from .folder import PathLike

RPC_SETTING = "FEDWITNESS_EVM_RPC"
KEY_SETTING = "FEDWITNESS_EVM_KEY"
PASSWORD_SETTING = "FEDWITNESS_EVM_PASSWORD"


def open_chain(rpc: Any) -> EvmChain:
    """Connect to the EVM node at `rpc`, or at the URL in the environment."""
    if not (node := rpc or os.environ.get(RPC_SETTING)):
        raise InputError(f"name the EVM node's URL, with rpc or in {RPC_SETTING}")
    try:
        return EvmChain(node)
    except EvmError as error:
        raise InputError(str(error)) from None


def open_account(keystore: PathLike | None, password: str | None) -> LocalAccount:
    """Load the account from a keystore or the environment. No error repeats its input, which may be a key."""
    if keystore is None:
        if not (key := os.environ.get(KEY_SETTING, "").strip()):
            raise InputError(f"name a keystore, or put the account's private key in {KEY_SETTING}")
        try:
            return cast(LocalAccount, Account.from_key(key))
        except Exception:
            raise InputError(f"{KEY_SETTING} is not a private key: that is 64 hexadecimal digits") from None
    password = os.environ.get(PASSWORD_SETTING) if password is None else password
    if password is None:
        raise InputError(f"put the keystore's password in {PASSWORD_SETTING}")
    try:
        with Path(keystore).expanduser().open("rb") as file:
            return cast(LocalAccount, Account.from_key(Account.decrypt(json.loads(file.read(2**16)), password)))
    except OSError as error:
        raise InputError(f"cannot read the keystore: {error.strerror}") from None
    except Exception:
        raise InputError("cannot open the keystore: the password is wrong, or it is no keystore") from None
