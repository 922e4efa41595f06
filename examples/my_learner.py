import numpy as np


class Softmax:
    """Softmax regression in NumPy, behind FADO's five methods."""

    def initialize(self):
        self.weights = np.zeros((784, 10), np.float32)

    def get_parameters(self):
        return [self.weights]

    def set_parameters(self, parameters):
        (self.weights,) = parameters

    def train(self, x, y, hyperparameters, rng):
        size = hyperparameters.batch_size
        for _ in range(hyperparameters.epochs):
            for batch in np.split(rng.permutation(len(y)), range(size, len(y), size)):
                error = self._probabilities(x[batch]) - np.eye(10, dtype=np.float32)[y[batch]]
                self.weights -= hyperparameters.learning_rate * x[batch].reshape(-1, 784).T @ error / len(batch)

    def evaluate(self, x, y):
        probabilities = self._probabilities(x)
        return -np.log(probabilities[np.arange(len(y)), y] + 1e-12).mean(), (probabilities.argmax(1) == y).mean()

    def _probabilities(self, x):
        scores = x.reshape(-1, 784) @ self.weights
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)
