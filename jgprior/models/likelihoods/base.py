"""What a likelihood is, and the special functions that several share."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from jgprior._core.checks import is_concrete
from jgprior._core.types import Key, Theta
from jgprior.errors import InputError

Outputs = Float[Array, "..."]
Labels = Shaped[Array, "..."]


class Likelihood(eqx.Module):
    """p(y | outputs), row by row. To add one, subclass this and write `is_valid`, `loss` and `distribution`.

    Each method takes θ, from which it reads its own `parameters`; the rows' outputs, on the link scale; and
    their `column`, which is 1 where the model has none.
    """

    has_column: bool = eqx.field(static=True, default=False, kw_only=True)
    """The last column of x is no input, but each row's exposure, trials, event or standard error."""

    name: ClassVar[str]
    wanted: ClassVar[str]
    """The values that it accepts, in words."""
    role: ClassVar[str | None] = None
    """What its column is called."""
    ratio: ClassVar[str | None] = None
    """What exp(coefficient) is called."""
    has_classes: ClassVar[bool] = False
    is_ordered: ClassVar[bool] = False
    is_discrete: ClassVar[bool] = False
    is_convex: ClassVar[bool] = False
    """In the outputs and its own parameters together."""
    levels_off: ClassVar[bool] = False
    """Some outcome becomes certain at an extreme output, as a class, a count of 0 or a censored time does."""
    is_location: ClassVar[bool] = False
    """The outputs are in the target's units, so the target may be standardised."""
    is_normal: ClassVar[bool] = False
    is_censored: ClassVar[bool] = False
    """Its column is part of the outcome, so new rows come without it."""
    prior_scale: ClassVar[float] = 2.0
    """The standard deviation of the default prior on its own parameters."""

    @classmethod
    def of_table(cls, num_classes: int | None, has_column: bool) -> "Likelihood":
        return cls(has_column=has_column)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return ()

    def parameters(self) -> dict[str, Any]:
        """Its unconstrained parameters, at zero. Their names start with `log_`; `log_scale` is the noise."""
        return {}

    def readable(self, theta: Theta) -> dict[str, Any]:
        """Its parameters as people report them."""
        return {}

    def link(self, y: Any, column: Any) -> Any:
        """A rough output for each row alone, in NumPy, from which a fit may start."""
        return np.zeros(len(y))

    @abc.abstractmethod
    def is_valid(self, y: Any, column: Any) -> Any:
        """With operators alone, so that it serves NumPy and JAX."""

    @abc.abstractmethod
    def loss(self, theta: Theta, outputs: Outputs, y: Labels, column: Any = 1.0) -> Outputs:
        """−ln p(y) of valid rows."""

    @abc.abstractmethod
    def distribution(self, theta: Theta, outputs: Outputs, column: Any = 1.0) -> Any:
        """As a NumPyro distribution."""

    def draw(self, key: Key, theta: Theta, outputs: Outputs, column: Any = 1.0) -> Labels:
        return self.distribution(theta, outputs, column).sample(key)

    def steady_curvature(self, theta: Theta) -> Any:
        """A positive constant to stand for the loss's second derivative in the output, if that can be negative."""
        return None

    def probabilities(self, theta: Theta, outputs: Outputs) -> Outputs:
        raise InputError(f"The likelihood {self.name} has no classes.")

    def moments(self, theta: Theta, outputs: Outputs, column: Any = 1.0) -> tuple[Outputs, Outputs]:
        """The mean and the variance."""
        distribution = self.distribution(theta, outputs, column)
        return distribution.mean, distribution.variance

    def cdf(self, theta: Theta, outputs: Any, y: Any, column: Any = 1.0) -> np.ndarray:
        """In NumPy, and never traced: on a CPU, XLA's incomplete beta and gamma take ten times as long as SciPy's."""
        return np.asarray(self.distribution(theta, outputs, column).cdf(y))

    def first_invalid(self, y: Any, column: Any = 1.0) -> int | None:
        with np.errstate(invalid="ignore"):
            valid = self.is_valid(np.asarray(y, float), np.asarray(column, float))
        return None if valid.all() else int(np.argmin(valid))

    def checked_loss(self, theta: Theta, outputs: Outputs, y: Any, column: Any) -> Outputs:
        """A traced label cannot raise. NaN keeps one that is out of range from being quietly clamped."""
        y = jnp.asarray(y).astype(jnp.promote_types(outputs.dtype, jnp.float32))
        y = jnp.where(self.is_valid(y, column), y, jnp.nan)
        return self.loss(theta, outputs, y, column) + 0 * y

    def check_labels(self, y: Any, column: Any = 1.0) -> None:
        if is_concrete(y, column) and (row := self.first_invalid(y, column)) is not None:
            beside = f", with {self.role} {np.asarray(column)[row]:g}" if self.has_column else ""
            raise InputError(
                f"Labels must be {self.wanted}, but row {row} has {np.asarray(y)[row]:g}{beside}. Recode them, or "
                "mask the row with `where`."
            )


def distributions() -> Any:
    """NumPyro's distributions, imported on first use: fitting alone does not need them."""
    import numpyro.distributions

    return numpyro.distributions


def special() -> Any:
    """SciPy's special functions, likewise."""
    import scipy.special

    return scipy.special


def is_count(values: Any) -> Any:
    return (values >= 0) & (values % 1 == 0)


def is_positive(values: Any) -> Any:
    return (values > 0) & (values < np.inf)


@jax.custom_jvp
@jax.jit  # so that its many steps are traced once
def softplus(z: Outputs) -> Outputs:
    """ln(1 + eᶻ). It is most of the cost of logistic regression, and XLA's `log1p` is slow on a CPU."""
    tail = jnp.exp(-jnp.abs(z))
    ratio = tail / (2 + tail)  # at most 1/3, and ln(1 + tail) = 2·artanh(ratio)
    series: Any = 0
    square = ratio**2
    for power in range(31 if z.dtype == jnp.float64 else 13, 0, -2):
        series = series * square + 2 / power
    return jnp.maximum(z, 0) + series * ratio


softplus.defjvps(lambda tangent, _, z: tangent * jax.nn.sigmoid(z))


def stirling(x: Any) -> Any:
    """ln Γ(x) − (x − ½)·ln x + x − ½·ln 2π, to 1e-12 for x ≥ 10."""
    return (1 / 12 - (1 / 360 - (1 / 1260 - x**-2 / 1680) * x**-2) * x**-2) / x


def log_rising(y: Any, r: Any) -> Outputs:
    """ln[Γ(r + y) / (Γ(r)·rʸ)], without the cancellation of two `gammaln` when r is large."""
    shifted = r + 10
    shifted_rise = (y + shifted - 0.5) * jnp.log1p(y / shifted) - y + stirling(y + shifted) - stirling(shifted)
    steps = jnp.log1p(jnp.expand_dims(y, -1) / (jnp.expand_dims(r, -1) + np.arange(10, dtype=np.float32))).sum(-1)
    return shifted_rise + y * jnp.log1p(10 / r) - steps
