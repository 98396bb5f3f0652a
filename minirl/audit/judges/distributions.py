"""The two kinds of policy, in numpy: log-probabilities, and gradients by their parameters.

Parameters are [N, width], as in `table.scores`. Actions are [N, dimensions].
"""

import numpy as np

from minirl.audit.table import Array


class Categoricals:
    def __init__(self, sizes: tuple[int, ...]) -> None:
        self.sizes, self.firsts = sizes, np.cumsum([0, *sizes[:-1]])

    def log_prob(self, logits: Array, actions: Array) -> Array:
        return np.asarray((self._log_probs(logits) * self._one_hot(actions)).sum(1))

    def mode(self, logits: Array) -> Array:
        return np.stack([part.argmax(1) for part in np.split(logits, self.firsts[1:], 1)], 1)

    def score(self, logits: Array, actions: Array) -> Array:
        """The gradient of `log_prob`."""
        return np.asarray(self._one_hot(actions) - np.exp(self._log_probs(logits)))

    def entropy_gradient(self, logits: Array) -> Array:
        return -self.reverse_kl_gradient(logits, np.zeros_like(logits))

    def kl_gradient(self, logits: Array, old: Array) -> Array:
        """Of KL(old || new)."""
        return np.asarray(np.exp(self._log_probs(logits)) - np.exp(self._log_probs(old)))

    def reverse_kl_gradient(self, logits: Array, old: Array) -> Array:
        log_probs = self._log_probs(logits)
        probs, log_ratios = np.exp(log_probs), log_probs - self._log_probs(old)
        return np.asarray(probs * (log_ratios - self._sum_by_part(probs * log_ratios)))

    def _log_probs(self, logits: Array) -> Array:
        highest = np.repeat(np.maximum.reduceat(logits, self.firsts, 1), self.sizes, 1)
        return np.asarray(logits - highest - np.log(self._sum_by_part(np.exp(logits - highest))))

    def _sum_by_part(self, values: Array) -> Array:
        return np.repeat(np.add.reduceat(values, self.firsts, 1), self.sizes, 1)

    def _one_hot(self, actions: Array) -> Array:
        chosen = np.repeat(actions + self.firsts, self.sizes, 1)
        return np.asarray(chosen == np.arange(sum(self.sizes)))


class Gaussians:
    def log_prob(self, parameters: Array, actions: Array) -> Array:
        mean, std = np.split(parameters, 2, 1)
        each = -0.5 * ((actions - mean) / std) ** 2 - np.log(std * np.sqrt(2 * np.pi))
        return np.asarray(each.sum(1))

    def mode(self, parameters: Array) -> Array:
        return np.split(parameters, 2, 1)[0]

    def score(self, parameters: Array, actions: Array) -> Array:
        mean, std = np.split(parameters, 2, 1)
        z = (actions - mean) / std
        return np.hstack([z / std, (z**2 - 1) / std])

    def entropy_gradient(self, parameters: Array) -> Array:
        mean, std = np.split(parameters, 2, 1)
        return np.hstack([np.zeros_like(mean), 1 / std])

    def kl_gradient(self, parameters: Array, old: Array) -> Array:
        (mean, std), (old_mean, old_std) = np.split(parameters, 2, 1), np.split(old, 2, 1)
        move = mean - old_mean
        return np.hstack([move / std**2, 1 / std - (old_std**2 + move**2) / std**3])

    def reverse_kl_gradient(self, parameters: Array, old: Array) -> Array:
        (mean, std), (old_mean, old_std) = np.split(parameters, 2, 1), np.split(old, 2, 1)
        return np.hstack([(mean - old_mean) / old_std**2, std / old_std**2 - 1 / std])
