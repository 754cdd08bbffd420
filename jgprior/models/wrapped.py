"""Any network as a model."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jgprior._core.checks import is_concrete
from jgprior._core.trees import select_named, split_parameters
from jgprior._core.types import Batch, Key, Theta
from jgprior.errors import InputError
from jgprior.models.base import labelled
from jgprior.models.likelihoods import Classes, Likelihood, Normal


class Wrapped(eqx.Module):
    """What `wrap` returns."""

    apply: Callable[[Any, Any], Any]
    params: Theta
    held: Any
    """Frozen parameters and state, where `params` has None."""
    likelihood: Likelihood | None
    """None for as many classes as there are logits."""
    trained_on: Batch | None

    takes_sequences: ClassVar[bool] = True
    """A batch may be (x, y, mask)."""

    @property
    def _own(self) -> dict[str, Any]:
        return self.likelihood.parameters() if self.likelihood else {}

    def init(self, key: Key | None = None) -> Theta:
        """The wrapped parameters, whatever the key."""
        return {"network": self.params, **jax.tree.map(jnp.asarray, self._own)} if self._own else self.params

    def whole(self, theta: Theta) -> Any:
        """θ with the frozen parameters and state put back, as `apply` takes it."""
        return eqx.combine(theta["network"] if self._own else theta, self.held)

    def outputs(self, theta: Theta, x: Any) -> Float[Array, "n ..."]:
        outputs = self.apply(self.whole(theta), x)
        if not eqx.is_array(outputs) or outputs.ndim not in (1, 2, 3):
            got = f"shape {outputs.shape}" if eqx.is_array(outputs) else f"a {type(outputs).__name__}"
            raise InputError(
                "apply(params, x) must return logits or means of shape (n,) or (n, k), or logits of shape "
                f"(n, time, vocabulary), but gave {got}."
            )
        outputs = jnp.asarray(outputs, jnp.promote_types(outputs.dtype, jnp.float32))
        return outputs[:, 0] if outputs.shape[1:] == (1,) else outputs

    def observed(self, theta: Theta, x: Any) -> tuple[Likelihood, Any, Any]:
        x, column = (x[:, :-1], x[:, -1]) if self.likelihood and self.likelihood.has_column else (x, 1.0)
        outputs = self.outputs(theta, x)
        likelihood = self.likelihood or Classes(
            outputs.shape[-1] if outputs.ndim > 1 else 2, log_odds=outputs.ndim == 1
        )
        if outputs.shape[2 if outputs.ndim == 3 else 1 :] != likelihood.output_shape:
            raise InputError(
                f"The {likelihood.name} likelihood needs outputs of shape {(len(outputs), *likelihood.output_shape)}, "
                f"but the network gives {outputs.shape}."
            )
        return likelihood, outputs, column

    def check_batch(self, batch: Batch) -> None:
        jax.eval_shape(lambda: self.loss(self.init(), batch))

    def loss(self, theta: Theta, batch: Batch) -> Float[Array, "n"]:
        parts = labelled(self, batch)
        if parts is None:
            raise InputError("A wrapped network takes batches of the form (x, y); for sequences, also (x, y, mask).")
        likelihood, outputs, column = self.observed(theta, batch[0])
        if outputs.ndim == 3:
            return _of_sequences(likelihood, theta, outputs, *parts[1:])
        if len(batch) == 3:
            raise InputError("A batch (x, y, mask) needs logits of shape (n, time, vocabulary). Pass (x, y).")
        if np.shape(batch[1]) != (len(outputs),):
            raise InputError(
                f"y must have shape ({len(outputs)},), but has {np.shape(batch[1])}. "
                "For one-hot labels, use y.argmax(1); for a column, y[:, 0]."
            )
        likelihood.check_labels(batch[1], column)
        return likelihood.checked_loss(theta, outputs, batch[1], column)

    def predict(self, theta: Theta, x: Any) -> Any:
        likelihood, outputs, column = self.observed(theta, x)
        return likelihood.distribution(theta, outputs, column)


def _of_sequences(likelihood: Likelihood, theta: Theta, logits: Any, y: Any, real: Any) -> Float[Array, "n"]:
    """Each sequence's loss: the sum over its real tokens. The others' labels and logits may be anything."""
    if np.shape(y) != logits.shape[:2] or np.shape(real) not in ((), logits.shape[:2]):
        raise InputError(
            f"For logits of shape {logits.shape}, y and any mask must have shape {logits.shape[:2]}, but y has "
            f"{np.shape(y)}{f' and the mask {np.shape(real)}' if np.ndim(real) else ''}."
        )
    if is_concrete(y, real) and (invalid := likelihood.first_invalid(np.where(real, y, 0).ravel())) is not None:
        row, token = divmod(invalid, logits.shape[1])
        raise InputError(
            f"Tokens must be whole numbers from 0 to {logits.shape[2] - 1}, but row {row} has "
            f"{np.asarray(y)[row, token]} at position {token}. Mark padding with a batch (x, y, mask)."
        )
    logits, y = jnp.where(jnp.expand_dims(real, -1), logits, 0), jnp.where(real, y, 0)
    return likelihood.checked_loss(theta, logits, y, 1.0).sum(1, where=real)


def _row_by_row(state: Any, network: Any, x: Any) -> Any:
    return jax.vmap(network if state is None else lambda row: network(row, state)[0])(x)


def _from_package(value: Any, package: str) -> bool:
    return any(each.__module__.startswith(package) for each in type(value).__mro__)


def _from_nnx(module: Any) -> tuple[Callable[[Any, Any], Any], Any]:
    from flax import nnx

    module = nnx.clone(module)
    module.eval()
    graph, params, others = nnx.split(module, nnx.Param, ...)  # type: ignore[misc]
    apply = lambda others, params, x: nnx.merge(graph, params, others, copy=True)(x)
    return jax.tree_util.Partial(apply, others), params


def wrap(
    apply: Any,
    params: Any = None,
    likelihood: str | Likelihood = "classes",
    *,
    frozen: Iterable[str] = (),
    state: Any = None,
    trained_on: Batch | None = None,
) -> Wrapped:
    """A `Model` from a function and its parameters, or from a network. `model.init()` gives the parameters back.

    With logits of shape (n, time, vocabulary), a batch is `(x, y)` or `(x, y, mask)`. The example is then the
    sequence, and its loss is the sum over its real tokens.

    Args:
        apply: A function `apply(params, x)` that gives a batch's logits or means; or a Flax Linen module, with
            its variables as `params`; or, alone, an Equinox network of one row or a Flax NNX network of a batch.
            The last two run in evaluation mode. Flax's state, such as `batch_stats`, is left out of θ.
        likelihood: `"classes"`, `"normal"` (noise of sd 1), or an object from `models.likelihoods`. If that has
            parameters of its own, as `Normal()` has its noise, θ is `{"network": params, ...}`.
        frozen: Names of parameters or layers, such as `"layers.0"`, to leave out of θ.
        state: An Equinox network's `State`.
        trained_on: The rows that trained `params`, so that a certificate can refuse them.

    >>> model = wrap(lambda w, x: x @ w, jnp.zeros((3, 2)))
    >>> model.loss(model.init(), (jnp.ones((1, 3)), jnp.array([1]))).round(3).tolist() == [jnp.log(2).round(3)]
    True
    """
    if _from_package(apply, "flax.linen"):
        apply = apply.apply
    elif params is None and _from_package(apply, "flax.nnx"):
        apply, params = _from_nnx(apply)
    elif params is None and isinstance(apply, eqx.Module):
        apply, params = jax.tree_util.Partial(_row_by_row, state), eqx.nn.inference_mode(apply)
    if params is None or not callable(apply):
        raise InputError("Call wrap(apply, params), where apply(params, x) gives logits or means; or wrap(network).")
    if not isinstance(likelihood, Likelihood) and likelihood not in ("classes", "normal"):
        raise InputError(f"`likelihood` must be classes, normal or one of models.likelihoods, not {likelihood!r}.")
    is_held = select_named(params, [frozen] if isinstance(frozen, str) else frozen)
    if _from_package(getattr(apply, "__self__", None), "flax.linen"):
        if "params" not in params:
            raise InputError('A Linen module needs all its variables, as `init` gave them: {"params": ...}.')
        is_held = jax.tree.map_with_path(lambda path, held: held or path[0].key != "params", is_held)
    is_held = jax.tree.map(lambda held, leaf: held and eqx.is_array(leaf), is_held, params)
    held, params = eqx.partition(jax.tree.map(lambda a: jnp.asarray(a) if eqx.is_array(a) else a, params), is_held)
    split_parameters(params)
    family = likelihood if isinstance(likelihood, Likelihood) else Normal(1.0) if likelihood == "normal" else None
    # A Partial keeps the function out of the leaves, so that the model passes through plain jit.
    return Wrapped(jax.tree_util.Partial(apply), params, held, family, trained_on)
