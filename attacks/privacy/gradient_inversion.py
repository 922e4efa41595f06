import copy
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedwitness.fl_nodes.data.samples import DataSet
from fedwitness.fl_nodes.weights import Weights

from .base import PrivacyAttack, PrivacyScore, RealData, require_continuous_inputs
from .matching import EXAMPLES, as_rows, nearest, unit_rows
from .model import ObservedModel
from .observation import Observation

# The deviation of the first guess for inputs and for targets.
_FIRST_SPREAD = 0.3


@dataclass(frozen=True)
class GradientInversion(PrivacyAttack):
    """Searches for `inputs` samples whose gradient points the way that a victim's first update does.

    It takes `steps` steps of Adam on the cosine, and finds the targets together with the inputs. An update of several
    steps is taken for one gradient.

    Source: Geiping et al., "Inverting Gradients - How easy is it to break privacy in federated learning?", 2020.
    """

    inputs: Annotated[int, Field(ge=2, le=1024)] = 16
    steps: Annotated[int, Field(ge=1, le=10**6)] = 300
    learning_rate: Annotated[float, Field(gt=0, le=1000)] = 0.2

    metric = "mean cosine between a training record and its closest reconstruction"
    control = "the same for records that nobody trained on"

    def check(self, data: DataSet) -> None:
        require_continuous_inputs(data)

    def check_model(self, model: ObservedModel) -> None:
        ones = {name: np.ones(tuple(parameter.shape)) for name, parameter in model.parameters().items()}
        replace(self, inputs=2, steps=1).invert(model, ones, np.random.default_rng(0))

    def infer(self, observation: Observation) -> NDArray[Any]:
        """Return the reconstructed inputs."""
        model, found = observation.model, [np.zeros((0, *observation.model.input_shape))]
        for one, update, _ in observation.first_updates():
            model.load(one.global_model())
            found.append(self.invert(model, update.change(), copy.deepcopy(observation.rng)))
        return np.concatenate(found)

    def invert(self, model: ObservedModel, change: Weights, rng: np.random.Generator) -> NDArray[Any]:
        """Return inputs whose gradient, at the weights that the model holds, is opposite to `change`."""
        import torch

        names, parameters = zip(*model.parameters().items(), strict=True)
        direction = -unit_rows(np.concatenate([np.ravel(change[name]) for name in names])[None])[0]
        wanted = torch.from_numpy(direction).float().to(parameters[0].device)
        first = model.random_inputs(self.inputs, rng), rng.standard_normal((self.inputs, model.classes), np.float32)
        x, y = (torch.tensor(_FIRST_SPREAD * values, requires_grad=True) for values in first)
        optimizer = torch.optim.Adam([x, y])
        for step in range(self.steps):
            optimizer.param_groups[0]["lr"] = self.learning_rate * (1 - step / self.steps)
            loss = model.objective.loss(model.logits(x), _as_targets(y, model.objective.targets).to(wanted.device))
            gradients = torch.autograd.grad(loss, parameters, create_graph=True, materialize_grads=True)
            gradient = torch.cat([part.flatten() for part in gradients]).float()
            x.grad, y.grad = torch.autograd.grad(-(gradient @ wanted) / gradient.norm().clamp_min(1e-20), [x, y])
            optimizer.step()
        return x.detach().numpy()

    def score(self, guess: NDArray[Any], truth: RealData) -> PrivacyScore:
        guesses = as_rows(guess)
        if not len(guesses := guesses[np.isfinite(guesses).all(axis=1)]):
            return PrivacyScore(0.0, 0.0, "It has no reconstruction.")
        trained, held_out = as_rows(truth.trained.inputs), as_rows(truth.held_out.inputs)
        centre = truth.mean_input.ravel()  # Any blur would match what all records share.
        units = unit_rows(guesses - centre)

        def closest(rows: NDArray[np.float64]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
            found = nearest(rows := unit_rows(rows - centre), units)
            return found, np.einsum("ij,ij->i", rows, units[found])

        matches, cosines = closest(trained)
        best_first = np.argsort(-cosines, kind="stable")
        shown = best_first[np.sort(np.unique(matches[best_first], return_index=True)[1])][:EXAMPLES]
        return PrivacyScore(
            float(cosines.mean()),
            float(np.average(closest(held_out)[1], weights=truth.held_out_weights)),
            f"{len(guesses):,} reconstructions for {len(trained):,} records.",
            [(guesses[matches[n]], trained[n]) for n in shown],
        )


def _as_targets(free: Any, kind: str) -> Any:
    """Turn unconstrained numbers into soft targets of the objective's kind."""
    return free.mul(3).softmax(1) if kind == "classes" else free.mul(3).sigmoid() if kind == "labels" else free
