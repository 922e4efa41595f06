from dataclasses import dataclass

import numpy as np

import fedwitness

LENGTH = fedwitness.Tensor(name="length", shape=[1], dtype="float64", buffer=False)


def length_of(update):
    return np.sqrt(sum(np.square(values, dtype=np.float64).sum() for values in update.values()))


@dataclass(frozen=True)
class SharedBound(fedwitness.Algorithm):
    """Each client reports the mean length of its updates so far, and clips the next to `slack` times their median."""

    slack: float = 1.5

    def server_payload(self, trained):
        return [LENGTH]

    def client_payload(self, trained):
        return [LENGTH]

    def broadcast(self, context):
        return {"length": [context.state.get("median", 0.0)]}

    def client_step(self, train, context):
        update = train()
        bound, length = self.slack * context.payload["length"].item(), length_of(update)
        factor = float(bound / length) if 0 < bound < length else 1.0
        return {name: factor * values for name, values in update.items()}

    def reply(self, update, context):
        lengths = context.state.setdefault("lengths", [])
        lengths.append(float(length_of(update)))
        return {"length": [np.mean(lengths)]}

    def server_step(self, context):
        update = context.aggregate()
        context.state["median"] = float(np.median([payload["length"] for _, payload in context.payloads()]))
        return update
