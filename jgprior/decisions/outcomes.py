"""How an arm's result follows from its true value: a count of events, or a mean."""

import dataclasses
import math
import numbers
from typing import Any, ClassVar

import numpy as np
from scipy import special, stats

from jgprior._core.checks import as_numbers
from jgprior.errors import InputError


class Outcome:
    """A value is a rate or a mean, and a link is the same on the whole real line."""

    name: ClassVar[str]
    values: ClassVar[tuple[float, float]]
    links: ClassVar[tuple[float, float]]
    """Those whose values rounding leaves intact."""
    is_count: ClassVar[bool] = True

    def link(self, values: Any) -> Any:
        raise NotImplementedError

    def value(self, links: Any) -> Any:
        raise NotImplementedError

    def log_derivative(self, links: Any) -> Any:
        """ln d value/d link, which is also the flat prior's log density."""
        raise NotImplementedError

    def log_likelihood(self, results: Any, size: float, links: Any) -> Any:
        """But for a constant."""
        raise NotImplementedError

    def estimate(self, results: Any, size: float) -> tuple[Any, Any]:
        """Roughly, the link that the results point to, and its standard error."""
        raise NotImplementedError

    def results(self, values: Any, size: float) -> Any:
        """Their distribution, from SciPy."""
        raise NotImplementedError

    def check_values(self, name: str, values: Any) -> None:
        (low, high), array = self.values, as_numbers(name, values)
        is_valid = np.isfinite(array) & (array >= low) & (array <= high)
        if not is_valid.all():
            raise InputError(
                f"`{name}` is a true {'rate' if self.is_count else 'mean'}, so for a {self.name} outcome it must be "
                f"finite and within [{low:g}, {high:g}], but got {array[~is_valid].flat[0]:g}."
            )

    def check_result(self, name: str, result: Any, size: float) -> None:
        most = self.values[1] * size if size else 0
        is_number = isinstance(result, numbers.Real) and math.isfinite(result)
        if not is_number or (self.is_count and (result % 1 or not 0 <= result <= most)):
            wanted = f"a count of events from 0 to {most:g}" if self.is_count else "the arm's mean"
            raise InputError(f"`{name}` must be {wanted}, but got {result!r:.60}.")


class Binomial(Outcome):
    name, values, links = "binomial", (0.0, 1.0), (-600.0, 20.0)

    def link(self, values: Any) -> Any:
        return special.logit(values)

    def value(self, links: Any) -> Any:
        return special.expit(links)

    def log_derivative(self, links: Any) -> Any:
        return links - 2 * np.logaddexp(0, links)

    def log_likelihood(self, results: Any, size: float, links: Any) -> Any:
        return results * links - size * np.logaddexp(0, links)

    def estimate(self, results: Any, size: float) -> tuple[Any, Any]:
        events, others = results + 0.5, size - results + 0.5
        return np.log(events / others), np.sqrt(1 / events + 1 / others)

    def results(self, values: Any, size: float) -> Any:
        return stats.binom(int(size), values)


class Poisson(Outcome):
    name, values, links = "poisson", (0.0, np.inf), (-600.0, 600.0)

    def link(self, values: Any) -> Any:
        return np.log(values)

    def value(self, links: Any) -> Any:
        return np.exp(np.minimum(links, self.links[1]))

    def log_derivative(self, links: Any) -> Any:
        return links

    def log_likelihood(self, results: Any, size: float, links: Any) -> Any:
        return results * links - size * self.value(links)

    def estimate(self, results: Any, size: float) -> tuple[Any, Any]:
        return np.log((results + 0.5) / size), (results + 0.5) ** -0.5

    def results(self, values: Any, size: float) -> Any:
        return stats.poisson(size * values)


@dataclasses.dataclass(frozen=True)
class Normal(Outcome):
    sigma: float

    name, values, links, is_count = "normal", (-np.inf, np.inf), (-1e300, 1e300), False

    def link(self, values: Any) -> Any:
        return values

    def value(self, links: Any) -> Any:
        return links

    def log_derivative(self, links: Any) -> Any:
        return np.zeros_like(links)

    def log_likelihood(self, results: Any, size: float, links: Any) -> Any:
        return -size * ((results - links) / self.sigma) ** 2 / 2

    def estimate(self, results: Any, size: float) -> tuple[Any, Any]:
        return results, self.sigma / np.sqrt(size)

    def results(self, values: Any, size: float) -> Any:
        return stats.norm(*self.estimate(values, size))


def outcome_named(name: str, sigma: float) -> Outcome:
    return Normal(sigma) if name == "normal" else Binomial() if name == "binomial" else Poisson()
