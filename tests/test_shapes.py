import equinox as eqx
import jax.numpy as jnp
import pytest
from jaxtyping import Array, Float, TypeCheckError
from shapes import checked

from jgprior.models.features import FeatureNetwork


def test_the_annotated_shapes_are_enforced():
    with pytest.raises(TypeCheckError, match="inputs"):
        FeatureNetwork(2)(jnp.ones((5, 2)))


def test_an_axis_has_one_size_across_the_arguments_the_result_and_a_records_fields():
    @checked
    def head(x: Float[Array, "n"], *, like: Float[Array, "n"], count: int) -> Float[Array, "n"]:
        return x[:count]

    @checked
    class Pair(eqx.Module):
        x: Float[Array, "n"]
        y: Float[Array, "n"]

    two, three = jnp.ones(2), jnp.ones(3)
    assert len(head(three, like=three, count=3)) == len(Pair(three, three).y) == 3
    with pytest.raises(TypeCheckError, match="like has shape"):
        head(three, like=two, count=3)
    with pytest.raises(TypeCheckError, match="return has shape"):
        head(three, like=three, count=2)
    with pytest.raises(TypeCheckError, match="y has shape"):
        Pair(three, y=two)
