"""Samplers suggest an option for each slot, and are told its score. Higher is better."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hyperprune.config.spaces import Choice

_SUGGESTIONS, _UNIFORM_DRAWS = 100, 10_000


class Sampler:
    """Random search, and the base of the others."""

    def __init__(self, slots: Sequence[int], seed: int) -> None:
        self.slots, self.random = list(slots), np.random.default_rng(seed)
        self.records: list[tuple[Choice, float]] = []

    def uniform(self) -> Choice:
        return tuple(self.random.integers(self.slots).tolist())

    def suggest(self) -> Choice:
        return self.uniform()

    def record(self, choice: Choice, score: float) -> None:
        self.records.append((choice, score))

    def propose(self, accept: Callable[[Choice], bool]) -> Choice | None:
        """A suggestion that passes, else a uniform draw that does; None if those keep failing too."""
        draws = (
            self.suggest() if i < _SUGGESTIONS else self.uniform()
            for i in range(_SUGGESTIONS + _UNIFORM_DRAWS)
        )
        return next(filter(accept, draws), None)

    def state_dict(self) -> dict[str, Any]:
        return {"records": list(self.records), "random": self.random.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Into a new sampler. All that one has learnt follows from its records."""
        for choice, score in state["records"]:
            self.record(choice, score)
        self.random.bit_generator.state = state["random"]


class Evolution(Sampler):
    """Regularised evolution: Real, Aggarwal, Huang and Le, AAAI 2019."""

    POPULATION, TOURNAMENT = 20, 10

    def suggest(self) -> Choice:
        population, free = self.records[-self.POPULATION :], np.flatnonzero(np.array(self.slots) > 1)
        if len(population) < self.POPULATION or not len(free):
            return self.uniform()
        rivals = self.random.choice(self.POPULATION, self.TOURNAMENT, replace=False)
        child = list(max((population[i] for i in rivals), key=lambda record: record[1])[0])
        slot = self.random.choice(free)
        child[slot] = int(child[slot] + self.random.integers(1, self.slots[slot])) % self.slots[slot]
        return tuple(child)


class NaturalGradient(Sampler):
    """Stochastic natural gradient on each slot's probabilities: Akimoto et al., ICML 2019."""

    BATCH = 4

    def __init__(self, slots: Sequence[int], seed: int) -> None:
        super().__init__(slots, seed)
        self.theta = [np.full(count, 1 / count) for count in slots]

    def suggest(self) -> Choice:
        draws = zip(self.theta, self.random.random(len(self.theta)), strict=True)
        return tuple(int(np.searchsorted(theta.cumsum()[:-1], draw, "right")) for theta, draw in draws)

    def record(self, choice: Choice, score: float) -> None:
        super().record(choice, score)
        if len(self.records) % self.BATCH:
            return
        choices, scores = map(np.array, zip(*self.records[-self.BATCH :], strict=True))
        best, worst = scores == scores.max(), scores == scores.min()
        utility = best / best.sum() - worst / worst.sum()
        free = [slot for slot, count in enumerate(self.slots) if count > 1]
        # The utilities add up to zero, so θ drops out of the mean of u·(x − θ).
        gradients = {s: np.bincount(choices[:, s], utility, self.slots[s]) / self.BATCH for s in free}
        length = np.sqrt(sum((gradient**2 / self.theta[s]).sum() for s, gradient in gradients.items()))
        for slot, gradient in gradients.items() if length > 1e-12 else ():
            count = self.slots[slot]
            floor = min(1 / (len(free) * (count - 1)), 0.9 / count)  # very few slots would leave no room
            above = np.maximum(self.theta[slot] + gradient / length, floor) - floor
            self.theta[slot] = floor + (1 - count * floor) * above / above.sum()


SAMPLERS: dict[str, type[Sampler]] = {"random": Sampler, "evolution": Evolution, "sng": NaturalGradient}
