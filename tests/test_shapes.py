import jax.numpy as jnp
import pytest
from jaxtyping import TypeCheckError

from jgprior.models.features import FeatureNetwork


def test_the_annotated_shapes_are_enforced():
    with pytest.raises(TypeCheckError, match="inputs"):
        FeatureNetwork(2)(jnp.ones((5, 2)))
