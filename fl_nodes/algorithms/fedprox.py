"""FedProx."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from ..learning.engine import Correction
from ..weights import Weights
from .base import Algorithm, ClientContext, LocalTraining


@dataclass(frozen=True)
class FedProx(Algorithm):
    """Keeps each client near the global model, by adding `mu` / 2 · ‖local - global‖² to its loss.

    Source: Li et al., "Federated Optimization in Heterogeneous Networks", 2020.
    """

    corrects_gradients = True

    mu: Annotated[float, Field(ge=0, le=1e6)] = 0.01

    def client_step(self, train: LocalTraining, context: ClientContext) -> Weights:
        return train(correction=Correction(proximal=self.mu, centre=context.global_model))
