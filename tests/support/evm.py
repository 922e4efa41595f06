"""An in-process EVM behind JSON-RPC, and a real node where anvil is installed."""

import http.server
import json
import shutil
import socket
import subprocess
import threading
from collections.abc import Mapping
from contextlib import contextmanager, suppress

import pytest
from eth_account import Account
from web3 import EthereumTesterProvider, HTTPProvider, Web3
from web3.exceptions import TransactionNotFound

import fedwitness
from fedwitness.network.fabric.plan import free_port
from tests.support.running import ROOT, wait_until

ACCESS_KEY = "an-access-key-in-the-url"


def on_the_wire(value):
    if isinstance(value, Mapping):
        return {key: on_the_wire(item) for key, item in value.items()}
    return Web3.to_hex(value) if isinstance(value, int | bytes) else value


@contextmanager
def in_process_node(intercept=lambda method, params, answer: answer()):
    """`intercept` gives the reply's `result` or `error`, or an HTTP status. `answer` has the chain make one."""
    evm = Web3(EthereumTesterProvider())

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            method, params = request["method"], request["params"]

            def answer():
                try:
                    return {"result": on_the_wire(evm.manager.request_blocking(method, params))}
                except TransactionNotFound:
                    return {"result": None}
                except Exception as error:
                    return {"error": {"code": -32000, "message": str(error)}}

            reply = intercept(method, params, answer)
            self.send_response(reply if isinstance(reply, int) else 200)
            self.end_headers()
            if not isinstance(reply, int):
                self.wfile.write(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | reply).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield evm, f"http://127.0.0.1:{server.server_port}/?{ACCESS_KEY}"
        finally:
            server.shutdown()


@contextmanager
def real_node():
    if not shutil.which("anvil"):
        pytest.skip("Foundry's anvil is not installed")
    port = free_port()

    def is_listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(["anvil", "--host", "127.0.0.1", "--port", str(port), "--silent"]) as node:
        try:
            wait_until(is_listening)
            yield Web3(HTTPProvider(f"http://127.0.0.1:{port}")), f"http://127.0.0.1:{port}/?{ACCESS_KEY}"
        finally:
            node.kill()


class Chain:
    def __init__(self, evm, url, monkeypatch):
        monkeypatch.setenv("no_proxy", "*")
        self.eth, self.url = evm.eth, url
        self.account = self.funded_account()
        monkeypatch.setenv("FEDWITNESS_EVM_KEY", self.account.key.hex())

    def funded_account(self, wei=10**18):
        account = Account.create()
        gift = {"from": self.eth.accounts[0], "to": account.address, "value": wei}
        self.eth.wait_for_transaction_receipt(self.eth.send_transaction(gift))
        return account

    def audit(self, run, account=None):
        report = fedwitness.audit(run, anchor=(account or self.account).address, rpc=self.url)
        return report.verdict, report.anchored_through, [f.code for f in report.findings if f.kind == "proof"]


def stored(name, tmp_path):
    return shutil.copytree(ROOT / "tests" / "fixtures" / name, tmp_path / name)
