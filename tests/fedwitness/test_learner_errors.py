"""What is found when the model is built and tried is reported under the key to change."""

import numpy as np
import pytest
from torch import nn

import fedwitness
from fedwitness.errors import BadSetting
from fedwitness.experiment.learner import Learner
from tests.support.running import first_scenario

TOKENS = fedwitness.Samples(np.arange(24).reshape(8, 3), np.arange(8) % 2)
TEXT = fedwitness.DataSet(TOKENS, TOKENS, vocabulary=24)


class Detached(fedwitness.Classification):
    def loss(self, outputs, targets):
        return outputs.detach().mean()


class Choosy(fedwitness.Classification):
    def check_model(self, predict, data):
        raise ValueError("it is too small")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"clients": {"augment": ["flip"]}}, "^clients.augment: the augmentation flip cannot be used"),
        ({"objective": Detached}, "^objective: the objective Detached fails: `loss` must"),
        ({"objective": Choosy}, "^model: lstm: the objective Choosy refuses it"),
        ({"model": lambda vocabulary: nn.Embedding(vocabulary, 4)}, r"(?s)^model: .*len\(vocabulary\)"),
    ],
)
def test_a_problem_names_its_key(keys, message):
    with pytest.raises(BadSetting, match=message):
        Learner(first_scenario({"model": "lstm"} | keys), TEXT, will_fork=False)
