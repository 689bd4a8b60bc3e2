"""What a classifier's scores are worth: the metric that suits its classes, guessing, and noise."""

import math
from dataclasses import dataclass
from statistics import NormalDist

from hyperprune.data.balance import is_skewed
from hyperprune.protocols import Metric, Scores

CLASS_EXAMPLES, CLASS_HITS = "class_examples", "class_hits"  # as scores, followed by `/` and a class's index
CLASS_SCORE = "class_score"  # likewise: its IoU or its average precision
_FEW = 4  # a lead of so many examples cannot reach 5% in a sign test
_Z = NormalDist().inv_cdf(0.975)


def class_counts(scores: Scores) -> dict[int, int]:
    """The examples of each class that has any."""
    names = (name for name in scores if name.startswith(CLASS_EXAMPLES))
    return {int(name.rpartition("/")[2]): round(scores[name]) for name in names}


def class_hits(scores: Scores) -> dict[int, int]:
    return {k: round(scores[name]) for k in class_counts(scores) if (name := f"{CLASS_HITS}/{k}") in scores}


@dataclass(frozen=True)
class Accuracy(Metric):
    percent: bool = True
    rounding: float = 1e-6
    by_class: bool | None = None  # whether `on` gives mean class accuracy; None leaves it to the examples

    @property
    def key(self) -> str:
        return "mean_class_top1" if self == MEAN_CLASS else self.name

    def on(self, scores: Scores) -> Metric:
        """Mean class accuracy, where the largest class has ten times the smallest."""
        by_class = is_skewed(class_counts(scores).values()) if self.by_class is None else self.by_class
        return MEAN_CLASS if by_class else self

    def guess(self, scores: Scores) -> float:
        """Of always guessing the commonest class."""
        by_class = self.on(scores) == MEAN_CLASS
        return 100 / len(class_counts(scores)) if by_class else scores["commonest_share"]

    def noise(self, scores: Scores, other: Scores) -> float:
        """A standard error of the difference, or the most that one example counts."""
        (variance, example), (more, _) = self._spread(scores), self._spread(other)
        return max(abs(variance + more) ** 0.5, example)

    def _spread(self, scores: Scores) -> tuple[float, float]:
        groups = _groups(self.on(scores), scores)
        scale = 100 / len(groups)
        return scale**2 * sum(p * (1 - p) / n for p, n in groups), scale / min(n for _, n in groups)

    def nearly_tied(self, scores: Scores, other: Scores) -> bool:
        return abs(self.value(scores) - self.value(other)) <= _FEW * self._spread(scores)[1] + self.rounding

    def interval(self, scores: Scores) -> tuple[float, float]:
        """Wilson's score interval. The classes' are combined as Newcombe does for a difference."""
        groups = _groups(self, scores)
        ends = [(p, *wilson(p, n)) for p, n in groups]
        below, above = (
            math.hypot(*(p - low for p, low, _ in ends)),
            math.hypot(*(up - p for p, _, up in ends)),
        )
        total, scale = sum(p for p, _ in groups), 100 / len(groups)
        return max(0, scale * (total - below)), min(100, scale * (total + above))

    def significantly_worse(self, scores: Scores, other: Scores, level: float) -> bool:
        """By Fisher's exact test of the mistakes."""
        from scipy.stats import fisher_exact

        hits = [(round(s["top1"] * s["examples"] / 100), round(s["examples"])) for s in (scores, other)]
        return fisher_exact([[right, total - right] for right, total in hits], "less").pvalue < level

    def has_learnt(self, scores: Scores) -> bool:
        return MEAN_CLASS.value(scores) >= (MEAN_CLASS.guess(scores) + 100) / 2

    def logged(self, scores: Scores) -> dict[str, float]:
        return {
            k: v for k, v in super().logged(scores).items() if CLASS_EXAMPLES not in k and CLASS_HITS not in k
        }

    def only_guesses(self, scores: Scores) -> bool:
        """As far as the examples can show, which those of one class cannot."""
        return len(class_counts(scores)) > 1 and not MEAN_CLASS.beats_guessing(scores)

    def standing(self, scores: Scores) -> int:
        """It counts too whether enough of the rarer classes is found to beat every constant answer."""
        return super().standing(scores) + (self.is_finite(scores) and MEAN_CLASS.beats_guessing(scores))

    def merit(self, scores: Scores) -> float:
        """Finite outputs count first, then beating a guess, and then the value."""
        return 1000 * self.standing(scores) + round(self.value(scores), 6)


class _Agreement(Accuracy):
    """Its classes are the dense network's answers, of which a rare one may be a mere slip."""

    def logged(self, scores: Scores) -> dict[str, float]:
        return {name: value for name, value in super().logged(scores).items() if name != MEAN_CLASS.key}


def _groups(metric: Metric, scores: Scores) -> list[tuple[float, float]]:
    """The metric is a mean over these: each has its share of hits, and its examples."""
    if metric == MEAN_CLASS:
        return [(scores[f"{CLASS_HITS}/{k}"] / n, n) for k, n in class_counts(scores).items()]
    return [(scores[metric.key] / 100, scores["examples"])]


def wilson(share: float, examples: float) -> tuple[float, float]:
    pull = _Z**2 / examples
    reach = math.sqrt(pull * max(0, share * (1 - share)) + pull**2 / 4)
    return (share + pull / 2 - reach) / (1 + pull), (share + pull / 2 + reach) / (1 + pull)


MEAN_CLASS = Accuracy("mean_class", "mean class accuracy")
TOP1 = Accuracy("top1", "top-1", beside=(MEAN_CLASS,))
AGREEMENT = _Agreement("agreement", "agreement", by_class=False)
