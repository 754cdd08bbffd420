"""A network's last layer: where it lies in θ, and the features in which the outputs are linear."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jgprior._core.batches import take_rows
from jgprior._core.precision import precise_jit
from jgprior._core.trees import named_parameters, path_name, select_named, split_parameters
from jgprior._core.types import Scalar, Theta
from jgprior.errors import InputError

Coefficients = Float[Array, "features outputs"]

_USUAL_NAMES = ("head", "out", "classifier", "final", "last", "logits")
_MAX_NONLINEARITY = 0.03
CHECKED_ROWS = 256


class Design(NamedTuple):
    """Rows whose outputs are offset + loadings·u."""

    offset: Float[Array, "n ..."]
    loadings: Float[Array, "n effects"]
    column: Float[Array, "n"]


class Layer(NamedTuple):
    """A dense layer, by its arrays' names. Its coefficients are the weights, and then any bias."""

    weight: str
    bias: str | None
    is_transposed: bool
    """Its outputs are the first axis of the weights, as in Equinox."""

    def coefficients(self, theta: Theta) -> Coefficients:
        named = named_parameters(theta)
        weight = named[self.weight].T if self.is_transposed else named[self.weight]
        weight = weight.reshape(len(weight), -1)
        return weight if self.bias is None else jnp.vstack([weight, named[self.bias].reshape(1, -1)])

    def set(self, theta: Theta, coefficients: Coefficients) -> Theta:
        weight = coefficients if self.bias is None else coefficients[:-1]
        new = {self.weight: weight.T if self.is_transposed else weight, self.bias: coefficients[-1]}

        def replaced(path: Any, leaf: Any) -> Any:
            name = path_name(path)
            return new[name].reshape(leaf.shape).astype(leaf.dtype) if name in new else leaf

        return jax.tree.map_with_path(replaced, theta)

    def features(self, model: Any, theta: Theta, x: Any) -> tuple[Float[Array, "n features"], Any, Any]:
        """The gradient of each row's first output in its coefficients; and the rows' outputs and column."""
        coefficients = self.coefficients(theta)

        def first_output(first: Any, row: Any) -> Any:
            at = self.set(theta, coefficients.at[:, 0].set(first))
            _, outputs, column = model.observed(at, jax.tree.map(lambda leaf: leaf[None], row))
            return outputs.ravel()[0], (outputs[0], jnp.ravel(column)[0])

        features, (outputs, column) = jax.vmap(jax.grad(first_output, has_aux=True), (None, 0))(coefficients[:, 0], x)
        return features.astype(outputs.dtype), outputs, column

    def nonlinearity(self, model: Any, theta: Theta, x: Any) -> Scalar:
        """The relative error of the features' linear prediction, at random coefficients."""
        coefficients = self.coefficients(theta)
        features, outputs, _ = self.features(model, theta, x)
        if outputs[0].size != coefficients.shape[1]:
            return jnp.asarray(jnp.inf)
        step = jax.random.normal(jax.random.key(0), coefficients.shape, coefficients.dtype)
        change = model.observed(self.set(theta, coefficients + step), x)[1] - outputs
        return jnp.linalg.norm(features @ step - change.reshape(len(change), -1)) / jnp.linalg.norm(change)


def _dense_layers(named: dict[str, Any], weight: str) -> Iterator[tuple[Layer, int]]:
    """Each way to read these weights as a layer, with its number of outputs."""
    shape, parent = named[weight].shape, weight.rpartition(".")[0]
    siblings = [name for name in named if name != weight and name.rpartition(".")[0] == parent]
    readings = {1: [(False, 1)], 2: [(False, shape[-1]), (True, shape[0])]}.get(len(shape), []) if shape else []
    for is_transposed, num_outputs in readings:
        biases = [name for name in siblings if named[name].size == num_outputs and not name.startswith("log_")]
        for bias in (*biases, None):
            yield Layer(weight, bias, is_transposed), num_outputs


def candidate_layers(theta: Theta, name: str | None = None) -> list[Layer]:
    """The likeliest to be the last come first. `name` must occur in the weights' path."""
    named = named_parameters(theta)
    is_allowed = jax.tree.leaves(select_named(split_parameters(theta)[0], [name])) if name else [True] * len(named)
    ranked = []
    for index, weight in enumerate(named):
        for layer, num_outputs in _dense_layers(named, weight) if is_allowed[index] else ():
            is_usual = any(word in weight.lower() for word in _USUAL_NAMES)
            is_equinox = layer.is_transposed == weight.endswith("weight")
            rank = named[weight].ndim == 2, layer.bias is not None, is_usual, index, -num_outputs, is_equinox
            if named[weight].size > 1:
                ranked.append((rank, layer))
    return [layer for _, layer in sorted(ranked, key=lambda pair: pair[0], reverse=True)]


@precise_jit
def is_last(layer: Layer, model: Any, theta: Theta, x: Any) -> Bool[Array, ""]:
    return layer.nonlinearity(model, theta, take_rows(x, slice(CHECKED_ROWS))) < _MAX_NONLINEARITY


def find_last(layers: Iterable[Layer], model: Any, theta: Theta, x: Any) -> Layer:
    """The first of them in which the outputs are linear."""
    shape = eqx.filter_eval_shape(model.observed, theta, x)[1].shape
    fitting = (layer for layer in layers if layer.coefficients(theta).shape[1] == (*shape, 1)[1])
    layer = next((layer for layer in fitting if len(shape) < 3 and is_last(layer, model, theta, x)), None)
    if layer is None:
        raise InputError(
            "There is no dense layer in which the outputs are linear. The network must end in one that is not "
            "frozen, and give one row of logits or one mean for each row, with no softmax after it."
        )
    return layer
