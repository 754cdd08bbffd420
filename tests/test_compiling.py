import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgprior._core.compiling import quick_jit

X = np.float32([1, 2])
CALLS = {
    "alone": lambda f: f(X),
    "in a jit": lambda f: jax.jit(f)(X),
    "in a jit, on constants": lambda f: jax.jit(lambda: f(X))(),
    "in a loop": lambda f: jax.lax.map(f, X),
    "in a vmap": lambda f: jax.vmap(f)(X),
    "in a gradient": lambda f: jax.grad(lambda x: f(x).sum())(X) / 2 * X,
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_compiler_options_never_reach_a_nested_call(call):
    np.testing.assert_allclose(call(quick_jit(lambda x: jnp.square(x))), [1, 4])
