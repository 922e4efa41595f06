import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedwitness
from fedwitness.fl_nodes.defenses import sealing
from fedwitness.fl_nodes.weights import UnusableModel
from tests.support.running import first_scenario, read_json, write

REROUTE = {"defenses": ["reroute"], "server": {"fetch_timeout": 2}}


def in_pieces(data, size):
    return (data[start : start + size] for start in range(0, len(data), size))


@given(data=st.binary(max_size=300), size=st.integers(1, 80), place=st.integers(0, 10**6))
def test_only_the_server_opens_a_sealed_stream_and_only_if_it_is_whole(consortium, data, size, place):
    server = consortium.server
    box = b"".join(sealing.sealed(in_pieces(data, size), server.identity.public_key))
    assert len(box) == len(data) + sealing.OVERHEAD
    assert b"".join(sealing.unsealed(in_pieces(box, size), server.key)) == data
    flipped = bytearray(box)
    flipped[place % len(box)] ^= 1
    for other, signer in (
        (box, consortium.clients["client-0"]),
        (bytes(flipped), server),
        (box[: place % len(box)], server),
    ):
        with pytest.raises(UnusableModel):
            list(sealing.unsealed(in_pieces(other, size), signer.key))


@pytest.mark.parametrize("tls", [True, False])
def test_dropped_and_damaged_models_arrive_unread_and_the_model_is_that_of_a_clean_run(run, clean_run, tls):
    attacks = [
        {"name": "drop", "clients": ["client-0"], "to_round": 1},
        {"name": "tamper", "clients": ["client-0", "client-1"], "from_round": 2},
        {"name": "eavesdrop", "direction": "all"},
    ]
    result = run(**REROUTE, network={"tls": tls}, attacks=attacks)
    assert (result.final_model, result.audit.findings) == (clean_run.final_model, [])
    assert [row["rerouted"] for row in result.metrics] == [1, 2]
    acts = read_json(result.folder / "truth.json")["attacks"][2]["acts"]
    heard = {act["detail"] for act in acts if "detail" in act}
    assert bool(heard) is not tls and not heard & {r["sha256"] for r in fedwitness.ledger(result, node="client-0")}
    assert len(list(result.folder.glob("nodes/client-2/models/*"))) == 2  # A mirror keeps nothing.


def test_it_cannot_help_once_every_link_is_blocked_or_the_client_withholds(run, tmp_path):
    code = """
        import fedwitness

        class NothingOut(fedwitness.Attack):
            def attack_reply(self, chunk, context):
                return fedwitness.Reset() if chunk.flow.callee == context.node_id else fedwitness.Forward()
    """
    attacks = [
        {"name": f"{write(tmp_path / 'block.py', code)}:NothingOut", "clients": ["client-0"], "direction": "all"},
        {"name": "withhold", "clients": ["client-1"]},
    ]
    result = run(**REROUTE, rounds=1, attacks=attacks)
    assert fedwitness.ledger(result)[-1]["excluded"] == {"client-0": "unreachable", "client-1": "unreachable"}
    assert (result.metrics[0]["rerouted"], result.summary["warnings"]) == (0, [])


def test_it_needs_a_second_client():
    with pytest.raises(fedwitness.InputError, match="second client"):
        first_scenario({"clients": {"count": 1}, "defenses": ["reroute"]})
