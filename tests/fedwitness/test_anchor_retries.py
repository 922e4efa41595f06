"""An anchor is paid for once, whatever the node does between the sending and the receipt."""

import json
from collections import defaultdict

import pytest
import rlp
from web3 import Web3

import fedwitness
from fedwitness.ledger_gateway import evm, evm_node
from tests.support.evm import Chain, in_process_node, stored

LIMITED = {"error": {"code": -32005, "message": "limit exceeded"}}
BROKEN = {"error": {"code": -32603, "message": "internal error"}}


class Node:
    """Answers a method with its `faults` first. With `mines` off, it keeps what is sent in `pool`."""

    def __init__(self):
        self.faults, self.sent, self.pool = defaultdict(list), [], {}
        self.mines = True
        self.now, self.pauses = 0.0, []

    def __call__(self, method, params, answer):
        if method == "eth_sendRawTransaction":
            self.sent.append(Web3.to_hex(Web3.keccak(hexstr=params[0])))
        if self.faults[method]:
            fault = self.faults[method].pop(0)
            return fault(answer) if callable(fault) else fault
        if method == "eth_sendRawTransaction" and not self.mines:
            self.pool[self.sent[-1]] = Web3.to_bytes(hexstr=params[0])
            return {"result": self.sent[-1]}
        if method == "eth_getTransactionByHash" and params[0] in self.pool:
            return {"result": {"hash": params[0], "gasPrice": Web3.to_hex(rlp.decode(self.pool[params[0]])[1])}}
        return answer()

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        self.pauses.append(seconds)


@pytest.fixture
def node(monkeypatch):
    node = Node()
    for module in evm, evm_node:
        monkeypatch.setattr(module, "time", node)
    return node


@pytest.fixture
def chain(node, monkeypatch):
    with in_process_node(node) as started:
        yield Chain(*started, monkeypatch)


@pytest.fixture
def folder(tmp_path):
    return stored("embedded-1", tmp_path)


def paid(chain):
    return chain.eth.get_transaction_count(chain.account.address)


def logged(folder):
    assert not (folder / "anchors.pending.json").exists()
    return [json.loads(line)["transaction"] for line in (folder / "anchors.jsonl").read_text().splitlines()]


def fail_to_confirm(folder, chain, node):
    with pytest.raises(fedwitness.FedwitnessError, match="not confirmed") as caught:
        fedwitness.anchor(folder, chain.url)
    assert node.sent[-1] in str(caught.value)
    assert "refused" not in str(caught.value) and "not anchored" not in str(caught.value)
    return node.sent[-1]


def delivered_then(reply):
    return lambda answer: (answer(), reply)[1]


@pytest.mark.parametrize(
    ("method", "fault"),
    [
        *(("eth_getTransactionReceipt", fault) for fault in (LIMITED, BROKEN, 429, 502, {"result": {}})),
        *(("eth_sendRawTransaction", fault) for fault in (LIMITED, 429)),
        *(("eth_sendRawTransaction", delivered_then(reply)) for reply in (LIMITED, BROKEN, 504)),
        *((method, LIMITED) for method in ("eth_chainId", "eth_estimateGas")),
    ],
)
def test_one_bad_reply_costs_nothing(folder, chain, node, method, fault):
    node.faults[method].append(fault)
    receipt = fedwitness.anchor(folder, chain.url)
    assert (paid(chain), logged(folder), set(node.sent)) == (1, [receipt["transaction"]], {receipt["transaction"]})
    assert not node.faults[method]
    assert chain.eth.get_transaction_receipt(receipt["transaction"])["contractAddress"] == receipt["address"]


def test_the_audit_waits_out_a_rate_limit(folder, chain, node):
    fedwitness.anchor(folder, chain.url)
    node.faults["eth_getCode"] += [LIMITED, 429, LIMITED]
    assert (chain.audit(folder), node.pauses) == (("valid", 15, []), [1, 2, 4])


@pytest.mark.parametrize("receipts", [[], [{"result": None}] * 99], ids=["kept", "pruned"])
def test_what_was_mined_unseen_is_found_by_the_next_try(folder, chain, node, receipts):
    node.faults["eth_getTransactionReceipt"] = [LIMITED] * 999
    sent = fail_to_confirm(folder, chain, node)
    node.faults["eth_getTransactionReceipt"] = list(receipts)
    assert fedwitness.anchor(folder, chain.url)["transaction"] == sent
    assert (paid(chain), logged(folder), node.sent) == (1, [sent], [sent])


def test_a_waiting_transaction_is_polled_gently_and_not_sent_again(folder, chain, node):
    node.mines = False
    sent = fail_to_confirm(folder, chain, node)
    assert node.pauses == [0.5, 1, 2, 4, 8, *[10] * 29]
    node.faults["eth_getTransactionReceipt"].append(
        lambda answer: (chain.eth.send_raw_transaction(node.pool.pop(sent)), answer())[1]
    )
    assert fedwitness.anchor(folder, chain.url)["transaction"] == sent
    assert (paid(chain), node.sent) == (1, [sent])


@pytest.mark.parametrize("cause", ["dropped", "underpriced"])
def test_a_stuck_transaction_is_replaced_under_its_own_nonce(folder, chain, node, cause):
    node.mines = False
    first = node.pool[fail_to_confirm(folder, chain, node)]
    if cause == "dropped":
        node.pool.clear()
    node.mines, node.faults["eth_gasPrice"] = True, [{"result": hex(3 * chain.eth.gas_price)}] * 9
    receipt = fedwitness.anchor(folder, chain.url)
    assert (paid(chain), logged(folder), len(set(node.sent))) == (1, [receipt["transaction"]], 2)
    with pytest.raises(Exception, match="nonce"):
        chain.eth.send_raw_transaction(first)


def test_a_nonce_that_another_transaction_took_is_given_up(folder, chain, node):
    node.faults["eth_sendRawTransaction"].append(BROKEN)
    fail_to_confirm(folder, chain, node)
    other = {"to": chain.account.address, "gas": 21_000, "gasPrice": 2 * chain.eth.gas_price, "nonce": 0}
    chain.eth.send_raw_transaction(chain.account.sign_transaction(other).raw_transaction)
    fedwitness.anchor(folder, chain.url)
    assert (paid(chain), chain.audit(folder)) == (2, ("valid", 15, []))


def test_an_open_anchor_is_settled_before_a_later_checkpoint_is_sent(chain, node, history, tmp_path):
    history.start()
    node.faults["eth_getTransactionReceipt"] = [BROKEN] * 999
    first = fail_to_confirm(tmp_path, chain, node)
    node.faults.clear()
    history.play_to_the_end()
    receipt = fedwitness.anchor(tmp_path, chain.url)
    assert (paid(chain), logged(tmp_path)) == (2, [first, receipt["transaction"]])
    assert receipt["checkpoint"]["height"] == history.ledger.last_block + 1


def test_a_checkpoint_that_is_anchored_is_not_paid_for_again(folder, chain):
    assert fedwitness.anchor(folder, chain.url) == fedwitness.anchor(folder, chain.url)
    assert paid(chain) == len(logged(folder)) == 1


def test_too_little_money_is_said_before_anything_is_sent(folder, chain, node, monkeypatch):
    monkeypatch.setenv("FEDWITNESS_EVM_KEY", chain.funded_account(wei=1000).key.hex())
    node.faults["eth_estimateGas"].append({"result": hex(80_000)})
    with pytest.raises(fedwitness.FedwitnessError, match=r"not anchored: .* has 1000 wei"):
        fedwitness.anchor(folder, chain.url)
    assert node.sent == []


def test_a_transaction_that_fails_on_the_chain_is_named_and_not_waited_for(folder, chain, node):
    node.faults["eth_estimateGas"].append({"result": hex(60_000)})
    with pytest.raises(fedwitness.FedwitnessError, match="was mined, and failed") as caught:
        fedwitness.anchor(folder, chain.url)
    assert node.sent[0] in str(caught.value)
    assert [fedwitness.anchor(folder, chain.url)["transaction"]] == logged(folder)
