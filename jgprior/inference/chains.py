"""Draws from Markov chains, and whether to believe them."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from jgprior._core.derivatives import frozen, without_derivative
from jgprior._core.trees import flatten
from jgprior._core.types import Key, Thetas
from jgprior.inference.energy import Energy
from jgprior.inference.method import Fit, Method

MAX_R_HAT = 1.05
MIN_ESS = 100
_PARAMETERS_AT_ONCE = 256


def _mixing(draws: np.ndarray) -> np.ndarray:
    from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
    from scipy.special import ndtri
    from scipy.stats import rankdata

    def normalised(values: np.ndarray) -> np.ndarray:
        ranks = rankdata(values.reshape(-1, values.shape[-1]), axis=0)
        return ndtri((ranks - 3 / 8) / (len(ranks) + 1 / 4)).reshape(values.shape)

    def of_block(block: np.ndarray) -> np.ndarray:
        bulk, tails = normalised(block), normalised(np.abs(block - np.median(block, axis=(0, 1))))
        half = block.shape[1] // 2
        ess = effective_sample_size(np.concatenate([bulk[:, :half], bulk[:, -half:]]))
        # Strongly antithetic chains make the estimate huge or negative; Stan caps it the same way.
        cap = block[..., 0].size * np.log10(block[..., 0].size)
        r_hat = np.maximum(split_gelman_rubin(bulk), split_gelman_rubin(tails))
        return np.stack([r_hat, np.where((ess < 0) | (ess > cap), cap, ess)])

    with np.errstate(all="ignore"):
        blocks = np.array_split(np.asarray(draws), -(-draws.shape[-1] // _PARAMETERS_AT_ONCE), axis=-1)
        return np.concatenate([of_block(block) for block in blocks], axis=1)


class Diagnostics(eqx.Module):
    """Rank-normalised split R-hat and bulk ESS (Vehtari et al. 2021) of each entry of the flattened θ.

    They are worked out on the host when read, so read them outside `jit`.
    """

    chains: Float[Array, "chains draws d"]
    diverging: Array
    """Per chain and draw."""

    @functools.cached_property
    def _both(self) -> np.ndarray:
        return _mixing(np.asarray(self.chains))

    @property
    def r_hat(self) -> np.ndarray:
        return self._both[0]

    @property
    def ess(self) -> np.ndarray:
        return self._both[1]

    @property
    def divergences(self) -> Array:
        return self.diverging.sum()

    def problems(self) -> list[str]:
        if not np.isfinite(self.chains).all():
            return ["The chains reached NaN or infinity. Check the data and `init`, and lower any step size."]
        problems = []
        if not self.r_hat.max() <= MAX_R_HAT:
            problems.append(
                f"The chains have not mixed: R-hat is {self.r_hat.max():.3f}, above {MAX_R_HAT}. Run them for "
                "longer. If that does not help, the posterior has several modes or is improper."
            )
        if self.ess.min() < MIN_ESS:
            problems.append(f"The smallest effective sample size is {self.ess.min():.0f}, under {MIN_ESS}. Draw more.")
        if self.divergences:
            problems.append(
                f"{self.divergences} of {self.diverging.size} transitions diverged, so the draws may be biased. "
                "Raise target_accept, or reparameterise the model."
            )
        return problems


class Samples(Fit):
    thetas: Thetas
    """The draws, chain after chain."""
    diagnostics: Any

    def problems(self) -> list[str]:
        return self.diagnostics.problems()

    def draws(self, key: Key, num_samples: int) -> Thetas:
        return self.thetas

    def summary(self) -> dict[str, Any]:
        diagnostics = self.diagnostics
        return {"r_hat": diagnostics.r_hat.max(), "ess": diagnostics.ess.min(), "divergences": diagnostics.divergences}


class Sampler(Method):
    """A method whose result is `Samples`."""

    function_name: ClassVar[str]

    def _differentiable(self, solve: Callable[[], Any], energy: Energy, key: Key) -> Samples:
        message = (
            f"{self.function_name} ({type(self).__name__}) has no derivative: its draws do not follow the posterior "
            "smoothly. Draw outside the function that you differentiate, and differentiate "
            "jg.expectation(posterior, thetas, f)."
        )
        return without_derivative(frozen(solve), message, energy, flatten(energy.like))
