"""Mistakes in the settings of differential privacy and secure aggregation."""

import pytest

from fedwitness.errors import BadSetting
from fedwitness.scenarios.resolving import as_written, resolve
from fedwitness.settings.yaml_text import read_yaml, write_yaml

MECHANISMS = ["dp-sgd", "client-dp", "server-dp"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        *(
            (f"defenses: [{{name: {name}, {key}: }}]", f"defenses.0.{key}: it has no value")
            for name in MECHANISMS
            for key in ("epsilon", "noise_multiplier")
        ),
        ("defenses: [{name: dp-sgd, epsilon: 3, delta: 0.5}]", "defenses.0.delta: .* at most 0.01"),
        ("defenses: [secure-aggregation]", "`secure_aggregation: true` at the top level"),
        ("secure_aggregation: {floor: 3}", "secure_aggregation.floor: .*'min_clients'"),
        ("secure_aggregation: {threshold: 3}", "secure_aggregation.threshold: .*'min_clients'"),
    ],
)
def test_a_mistake_is_refused_with_its_key(text, said):
    with pytest.raises(BadSetting, match=said):
        resolve(read_yaml(text))


@pytest.mark.parametrize("name", MECHANISMS)
@pytest.mark.parametrize("given", [{}, {"epsilon": 3, "delta": 0.01}])
def test_a_stored_scenario_loads_as_itself(name, given):
    scenario = resolve({"defenses": [{"name": name, **given}]})
    assert resolve(read_yaml(write_yaml(as_written(scenario)))) == scenario
