"""What parses other parties' bytes, with a valid input for each, and the one way in which each may refuse."""

import asyncio
import json
from contextlib import suppress

from fedwitness.chaincode import contract
from fedwitness.chaincode.envelope import open_envelope, read_identity
from fedwitness.chaincode.refusal import Refusal
from fedwitness.interceptor import preamble
from fedwitness.ledger_gateway import jsonrpc
from fedwitness.ledger_gateway.embedded.blocks import ChainVerifier, seal_block
from fedwitness.ledger_gateway.embedded.storage import stored_blocks
from fedwitness.ledger_gateway.ledger import BrokenChain, CannotOpenLedger
from fedwitness.ledger_gateway.service import _Session
from fedwitness.ledger_gateway.world_state import Draft


def targets(history, folder):
    """name -> (valid inputs, a function that raises if the product does anything but accept or refuse)"""
    history.start().publish_local("client-0")
    ledger, writer = history.ledger, history.ledger._writer
    genesis, *blocks = stored_blocks(folder)
    envelopes = [json.loads(block.body)["transactions"][0] for block in blocks]
    unsent = history.seal("client-1", "metadataPublish", history.local_fields("client-1"))

    def rpc(body):
        session = _Session(ledger, history.signers["client-1"].identity)
        session._left = lambda wait: 0
        reply = asyncio.run(jsonrpc.answer(body, session.dispatch))
        replies = json.loads(reply) if reply else []
        for one in replies if isinstance(replies, list) else [replies]:
            assert one.get("error", {}).get("code") != jsonrpc.INTERNAL_ERROR, one

    def record(body):
        """Signed anew, or nothing would get past the signature."""
        try:
            method, fields = jsonrpc.read_json(body)
            signer = history.signers[fields["node_id"]]
        except (ValueError, TypeError, KeyError):
            return
        with suppress(Refusal):
            contract.apply(
                Draft(ledger._state), open_envelope(signer.seal(ledger.ledger_id, method, fields), ledger.ledger_id)
            )

    def block(body):
        """As its writer could sign it, in the first place and in the second."""
        with suppress(ValueError, RecursionError):
            content = json.loads(body)
            for before in [], [genesis]:
                chain = ChainVerifier()
                sealed = seal_block(len(before), before[0].hash if before else "0" * 64, content, writer)
                _verify(chain, [*before, sealed])

    def header(data):
        _verify(ChainVerifier(), [genesis, blocks[0]._replace(header=data, signature=writer.sign(data))])

    def certificate(data):
        with suppress(Refusal):
            assert isinstance(read_identity(data).unit, str | None)

    def first_bytes(data):
        with suppress(preamble.BadPreamble):
            assert all(word.isascii() and word for word in preamble.decode(data))

    def call(method, **params):
        return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}

    calls = [
        call("metadataPublish", envelope=unsent),
        call("metadataGet", task_id="task", round_id=1, role="local", after_block=2, wait=1),
        call("metadataGet", task_id="task", bookmark="task/record"),
        [
            call("dataGet", task_id="task", node_id="server", round_id=1),
            call("taskGet", task_id="task"),
            call("ledgerInfo"),
        ],
    ]
    signed = [[envelope["method"], envelope["fields"]] for envelope in (*envelopes, unsent)]
    return {
        "json-rpc": ([json.dumps(one).encode() for one in calls], rpc),
        "record": ([json.dumps(one).encode() for one in signed], record),
        "block": ([genesis.body, blocks[0].body, blocks[-1].body], block),
        "header": ([blocks[0].header], header),
        "certificate": ([writer.identity.der, history.ledger._roots.der[0]], certificate),
        "preamble": ([preamble.encode("server", "client-0", "secret")], first_bytes),
    }


def _verify(chain, blocks):
    try:
        for block in blocks:
            chain.verify(block)
    except (BrokenChain, CannotOpenLedger):
        pass
    except Exception as error:
        raise AssertionError(error) from error
