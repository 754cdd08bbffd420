"""`learn_prior` for any model and family: by the engine of `grouped` where that serves, and otherwise by descent."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jgprior import _defaults as defaults
from jgprior._core.batches import Rows
from jgprior._core.checks import as_float, check_counts, check_range, checked_scalar
from jgprior._core.types import Batch, Key, Number, Progress
from jgprior.errors import InputError
from jgprior.learning.heads import OfLastLayer, prepared
from jgprior.learning.hyper import Hyper
from jgprior.learning.learned import LearnedPrior
from jgprior.learning.learner import STEPS_PER_ROUND, Learner
from jgprior.learning.objective import InnerName, check_inner, choose_inner
from jgprior.learning.setting import Setting, theta_like
from jgprior.learning.solver import Solver, serves
from jgprior.learning.tasks import Tasks, arrange, count_held_out
from jgprior.models.base import noise_of
from jgprior.models.simulators import Simulator
from jgprior.priors import LastLayer, Mixture
from jgprior.priors.families import GaussianFamily


@functools.cache
def _default_optimizer(learning_rate: float, num_steps: int) -> Any:
    return optax.adam(optax.cosine_decay_schedule(learning_rate, num_steps), b2=0.99)


def _usual_settings(family: Any) -> Any:
    if not isinstance(family, LastLayer):
        return defaults.Learn
    return defaults.LearnNewClasses if family.is_exchangeable else defaults.LearnLastLayer


def make_learner(
    key: Key,
    model: Any,
    family: Any,
    source: Tasks | Simulator | Batch,
    n: int,
    lam: Number = 1.0,
    *,
    tilt_weight: float | Sequence[float] | None = None,
    inner: InnerName = "auto",
    num_tasks: int = defaults.Learn.num_tasks,
    validation: float = defaults.Learn.validation,
    num_steps: int | None = None,
    learning_rate: float | None = None,
    optimizer: optax.GradientTransformation | None = None,
    learn_noise: bool = False,
    learn_lam: bool = False,
    own_rows: bool = False,
) -> Learner | Solver:
    is_last_layer = isinstance(family, LastLayer)
    if is_last_layer:
        model = getattr(model, "__self__", model)
        family = prepared(model, family, source)
    usual = _usual_settings(family)
    num_steps = usual.num_steps if num_steps is None else num_steps
    learning_rate = usual.learning_rate if learning_rate is None else learning_rate
    weights = np.ravel(usual.tilt_weights if tilt_weight is None else tilt_weight).astype(float)
    check_range("tilt_weight", weights)
    check_range("validation", validation, 0, 0.9)
    check_counts(n=n, num_steps=num_steps)
    if len(weights) > 1 and validation == 0:
        raise InputError("With validation=0 nothing can choose the tilt's weight. Set tilt_weight.")
    if learn_lam and weights.tolist() != [1.0]:
        raise InputError(
            "λ can be learned only at tilt_weight=1, where the objective is a bound. At other weights it runs away."
        )
    if learn_noise and noise_of(model) is None:
        raise InputError("learn_noise needs a built-in regression model with a starting `noise_scale`.")
    if isinstance(source, Tasks) and len(source) < 2 and isinstance(family, GaussianFamily | LastLayer | Mixture):
        raise InputError(
            "One task cannot show how tasks differ: this family would memorise it in its mean. Give several tasks; "
            "or, for a prior that suits samples of these rows, pass their batch as a pool."
        )
    if is_last_layer and learn_lam and family.mean.shape[1] > 1:
        raise InputError("For classes, LastLayer does not descend a bound, so it cannot learn λ.")
    family = family.prior if hasattr(family, "row_sites") else family
    model = model.__self__ if hasattr(getattr(model, "__self__", None), "row_sites") else model
    lam, tilted = checked_scalar("lam", lam, positive=True), bool(weights.any())
    setting = Setting(family, model, lam, as_float(1.0) if tilted else None, None, theta_like(family))
    if not jax.tree.leaves(Hyper.of(setting, learn_lam=learn_lam, learn_noise=learn_noise)):
        raise InputError(
            "This family has nothing to learn. Give it floating-point arrays; in a NumPyro model, write its "
            "hyperparameters as numpyro.param sites."
        )
    check_inner(inner, setting)

    def descent() -> Learner:
        task_key, own_key = jax.random.split(key)
        chosen = (
            OfLastLayer.of(family, source, n)
            if is_last_layer and isinstance(source, Tasks)
            else choose_inner(key, inner, setting)
        )
        curriculum = arrange(task_key, source, n, num_tasks, validation, chosen.cut)
        if not is_last_layer:
            Rows.checked("source", setting.loss_fn, curriculum.tasks.pooled()[0])
        num_rounds = -(-num_steps // STEPS_PER_ROUND)
        return Learner(
            dataclasses.replace(setting, reference=None if own_rows else curriculum.reference),
            chosen,
            curriculum,
            as_float(weights),
            own_key,
            optimizer or _default_optimizer(learning_rate, num_rounds * STEPS_PER_ROUND),
            num_rounds,
            learn_lam,
            learn_noise,
        )

    if is_last_layer or not isinstance(source, Tasks):
        return descent()
    if hasattr(family, "check_tasks"):
        family.check_tasks(source.rows)
    is_of_descent = learn_lam or optimizer is not None or learning_rate != defaults.Learn.learning_rate
    if is_of_descent or inner in ("variational", "particles") or not serves(setting, learn_noise):
        return descent()
    Rows.checked("source", setting.loss_fn, jax.device_get(source).pooled()[0])
    if validation:
        count_held_out(len(source), validation)
    return Solver(setting, source, n, validation, weights, key, num_steps, learn_noise, descent, inner == "auto")


def learn_prior(
    key: Key,
    model: Any,
    family: Any,
    source: Tasks | Simulator | Batch,
    n: int,
    lam: Number = 1.0,
    *,
    progress: Progress | None = None,
    **options: Any,
) -> LearnedPrior:
    """Learn base_φ·exp(−w·n·J) by minimising E_D min_q [λn·E_q L̂ + w·n·E_q J + KL(q‖base_φ)].

    Related `Tasks` of up to 12 parameters each are solved to the optimum of their evidence. Anything else, such as a
    network, is descended with Adam. `.converged` says whether it arrived, and a `FitWarning` says why not.

    The result has `.summary()`, `.save(path)`, `.fit(data)` and `.predict(x, data)` for a new task, the trained
    `.base`, and `.held_out`: the loss on held-out tasks beside no pooling and complete pooling.

    Args:
        model: A `Model`, or a loss function.
        family: Any Equinox module with `log_prob` and `sample`. All its floating-point arrays are trained.
            For a network, use `priors.LastLayer`; its defaults are 2,000 steps at 0.005, and a tilt
            of 1 for new classes and otherwise none.
            For a `NumPyroModel`, pass its `.prior`: the `numpyro.param` sites are trained, and returned as `.params`.
        source: Related `Tasks`, a simulator, or one batch as a pool.
        n: The number of rows that a new task is expected to have.

    Keyword Args:
        tilt_weight: w. 1 minimises the bound and 0 is empirical Bayes. By default held-out tasks choose
            among 0, 0.3 and 1; a list gives other candidates.
        validation (0.25): The share of tasks, or of a pool's rows, that chooses w and when to stop. Related
            tasks are then all used in one last descent of that length.
        inner ("auto"): Each task's posterior: "conjugate" where that is exact; "laplace", which the solver corrects by
            quadrature; or "variational" or "particles", which are always descended.
        num_tasks (64): Data sets to draw from a simulator or pool.
        num_steps (1000), learning_rate (0.03), optimizer: Adam with a cosine schedule, or any Optax optimizer.
            Giving either of the last two asks for a descent. The solver takes `num_steps` as its most.
        learn_noise, learn_lam (False): Also learn the model's one noise scale, or λ.
        own_rows (False): Take J under each data set's own rows, for a prior that will travel without its pool.
    """
    learner = make_learner(key, model, family, source, n, lam, **options)
    if isinstance(learner, Solver):
        solved = learner.solve(progress)
        if solved:
            return solved[0].reported()
        learner = learner.descent()
    state, total = learner.start(), learner.total_steps
    stride = 1 if progress else total
    for begin in range(0, total, stride):
        state = learner.advance(state, jnp.asarray(begin), jnp.asarray(begin + stride))
        if progress:
            jax.block_until_ready(state)
            progress(begin + stride, total)
    return learner.finish(state).reported()
