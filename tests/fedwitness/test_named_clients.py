"""Clients with names, listed in an order that is neither that of `in_node_order` nor the alphabet's."""

import numpy as np
import pytest

import fedwitness
from fedwitness.runs.folder import RunFolder
from fedwitness.scenarios.resolving import as_written
from fedwitness.simulation.private_files import require_keys
from tests.support.running import first_scenario, read_json, write

ROWS = {"south-bay": 50, "north": 100, "St.Elm": 75, "east": 125}
NAMES = list(ROWS)


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("named"), np.random.default_rng(0)
    for name, rows in ROWS.items():
        lines = (f"{a:.3f},{b:.3f},{int(a > b)}" for a, b in rng.normal(size=(rows, 2)))
        write(folder / f"{name}.csv", "\n".join(["a,b,y", *lines]))
    paths = [str(folder / f"{name}.csv") for name in NAMES]
    scenario = {
        "rounds": 3,
        "workers": 1,
        "data": {"name": "csv", "path": paths, "label": "y", "partition": "natural"},
        "clients": {"names": NAMES, "decline": [{"clients": ["St.Elm"], "rounds": 2}]},
        "attacks": [
            {"name": "sign-flip", "clients": ["south-bay"], "from_round": 3},
            {"name": "impersonate", "clients": ["east"], "to_round": 1},
            {"name": "label-inference", "observer": "member"},
        ],
    }
    return fedwitness.run(scenario, folder / "run")


def test_each_name_has_its_own_file_and_the_rules_and_attacks_find_it(named):
    local = [record for record in fedwitness.ledger(named, 3) if record["role"] == "local"]
    assert {record["node_id"]: record["num_samples"] for record in local} == {n: 0.8 * ROWS[n] for n in NAMES}
    excluded = [record["excluded"] for record in fedwitness.ledger(named, node="server")[1:]]
    assert [list(one) for one in excluded] == [["east"], ["St.Elm"], []]
    assert "south-bay" in str(read_json(named.folder / "truth.json")["attacks"][0])
    assert named.audit.verdict == "valid"
    assert first_scenario(named.folder / "scenario.yaml").attacks[2].parameters["member"] == "south-bay"
    assert [f.name for f in named.folder.glob("*.*") if "client-0" in f.read_text()] == []


def test_the_task_lists_its_members_as_a_deployed_server_does_and_its_keys_are_found_again(named):
    with fedwitness.debug(named) as debugger:
        assert [member.node_id for member in debugger.timeline.task.members] == ["east", "north", "St.Elm", "south-bay"]
    require_keys(RunFolder(named.folder), first_scenario(named.folder / "scenario.yaml"))


def test_a_named_client_is_cleared_by_its_disclosure(named, tmp_path):
    fedwitness.disclose(named, "north", tmp_path / "north.disclosure")
    assert fedwitness.audit(named, disclosures=[tmp_path / "north.disclosure"]).cleared == ["north"]


def test_a_repair_removes_a_named_client_and_keeps_the_order_of_the_names(named, tmp_path):
    values = as_written(first_scenario(named.folder / "scenario.yaml"))
    values["clients"]["names"] = NAMES[::-1]
    with fedwitness.debug(named, values) as debugger, pytest.raises(fedwitness.InputError, match="another order"):
        debugger.goto(3)
        debugger.restart(out=tmp_path / "swapped")
    with fedwitness.debug(named) as debugger:
        debugger.goto(3)
        debugger.remove("south-bay")
        repaired = debugger.restart(out=tmp_path / "repair")
    assert (repaired.summary["parent"]["barred"], repaired.audit.verdict) == (["south-bay"], "valid")


def test_a_count_of_attackers_picks_the_same_places_with_names_or_without():
    plain, with_names = (first_scenario({"clients": keys}) for keys in ({"count": 4}, {"names": NAMES}))
    assert with_names.named_clients(2) == [NAMES[plain.client_ids.index(c)] for c in plain.named_clients(2)]
    assert "names" not in as_written(plain)["clients"]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"clients": {"names": ["a", "b", "a"]}}, "clients.names: 'a' is listed twice"),
        ({"clients": {"names": ["north", "North"]}}, "differ only in case"),
        *(({"clients": {"names": ["a", name]}}, "reserved") for name in ("Server", "gateway-1", "all", "ca.org2")),
        ({"clients": {"names": ["St Mary"]}}, "'St Mary' cannot be a name"),
        ({"clients": {"names": ["north\n"]}}, "cannot be a name"),
        ({"clients": {"names": [1, 2]}}, "1 is not a name"),
        ({"clients": {"names": "north, south"}}, "give a list such as"),
        ({"clients": {"names": []}}, "give a list such as"),
        ({"clients": {"names": ["a", "b"], "count": 3}}, "clients.count: it is 3, and clients.names lists 2"),
        (
            {"clients": {"names": ["a"]}, "data": {"name": "csv", "path": ["a", "b"], "partition": "natural"}},
            "list 2 names, not 1",
        ),
        (
            {"clients": {"names": ["a"]}, "data": {"name": "csv", "path": "a", "group": "g", "partition": "natural"}},
            "values of data.group",
        ),
        (
            {"clients": {"names": ["a", "b"]}, "attacks": [{"name": "scale", "clients": ["client-0"]}]},
            "there is no 'client-0'. The clients are a, b.",
        ),
    ],
)
def test_bad_names_are_refused(keys, said):
    with pytest.raises(fedwitness.InputError, match=said):
        first_scenario(keys)
