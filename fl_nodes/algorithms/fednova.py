"""FedNova."""

import math
import statistics
from dataclasses import dataclass
from decimal import Context, Decimal, localcontext

from ..defenses.base import CannotRun, Vector
from .base import Algorithm, ServerContext, Setup


@dataclass(frozen=True)
class FedNova(Algorithm):
    """Scales each update to the same number of local steps, so that a client gains no weight by taking more.

    The server counts a client's steps from the samples that it claims. The defences see the scaled updates.

    Source: Wang et al., "Tackling the Objective Inconsistency Problem in Heterogeneous Federated Optimization", 2020.
    """

    counts_steps = True

    def check(self, setup: Setup) -> None:
        if setup.hyperparameters.optimizer != "sgd":
            raise CannotRun("it needs updates that are weighted sums of gradients. Set clients.optimizer to sgd")
        if "quarantine" in setup.defenses:
            raise CannotRun("quarantine would take a small client's scaled update for an attack. Use another defence")

    def server_step(self, context: ServerContext) -> Vector:
        settings = context.hyperparameters
        steps = [effective_steps(settings.step_count(count), settings.momentum) for count in context.samples]
        if context.is_robust:
            # The lower median, so that even of two clients neither can lengthen the step by its claim.
            common = statistics.median_low(steps)
        else:
            common = math.fsum(context.weights * steps) / math.fsum(context.weights)
        return context.aggregate({client: common / own for client, own in zip(context.node_ids, steps, strict=True)})


def effective_steps(steps: int, momentum: float) -> float:
    """Return the total weight of the gradients in an update: the paper's ‖a‖₁. Without momentum, that is `steps`."""
    if not momentum:
        return steps
    # In floats, the difference would cancel for a momentum near 1.
    with localcontext(Context(prec=60, traps=[])):
        rho = Decimal(momentum)
        return float((steps - rho * (1 - rho**steps) / (1 - rho)) / (1 - rho))
