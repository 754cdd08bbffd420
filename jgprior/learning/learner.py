"""The descent on a prior's parameters, as a state that can be paused and resumed."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jgprior._core.batches import Rows, count_rows
from jgprior._core.checks import known_equal
from jgprior._core.precision import precise_jit
from jgprior._core.trees import choose
from jgprior._core.types import Batch, Key, Scalar
from jgprior.inference import Posterior
from jgprior.inference.method import Checked, strongly_typed
from jgprior.learning.comparison import Comparison, compare, query_loss
from jgprior.learning.objective import Inner, Setting, free_energies
from jgprior.learning.tasks import Curriculum, HeldOut, Tasks
from jgprior.models.simulators import Simulator, gap_under
from jgprior.priors import Prior, Tilted

STEPS_PER_ROUND = 25


def trainable(family: Any) -> Any:
    """Its floating-point arrays, or those that it marks with `is_trainable`."""
    return eqx.filter(family, getattr(family, "is_trainable", eqx.is_inexact_array))


class LearnedPrior(Checked):
    base: Any
    """The trained family."""
    tilt_weight: Scalar
    lam: Scalar
    model: Any
    """With its noise scale, if that was learned."""
    reference: Any
    """The simulator or pool that J was taken under; None if each task uses its own rows."""
    objective: Float[Array, "weights rounds"]
    """The training objective per row and unit of λ, for each tilt weight tried; NaN after it stopped."""
    validation_loss: Float[Array, "weights rounds"]
    held_out: Comparison | None
    """On the held-out tasks. They also chose w and when to stop, so `learned` is a little optimistic."""

    @property
    def params(self) -> dict[str, Any]:
        """A NumPyro model's learned `param` sites, constrained: for `numpyro.handlers.substitute`."""
        return self.base.params

    def prior(self, data: Batch) -> Prior:
        """base·exp(−w·n·J) for a new task's data."""
        if known_equal(self.tilt_weight, 0):
            return self.base
        reference, loss_fn = data if self.reference is None else self.reference, getattr(self.model, "loss", self.model)
        return Tilted(self.base, gap_under(reference, loss_fn, self.lam), self.tilt_weight * count_rows(data))

    def posterior(self, data: Batch) -> Posterior:
        return Posterior(getattr(self.model, "loss", self.model), self.prior(data), data, self.lam)

    def failure(self) -> str | None:
        finite = all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(eqx.filter(self.base, eqx.is_inexact_array)))
        if finite and jnp.isfinite(self.objective).any():
            return None
        return "Learning the prior met a NaN. Check the data and the labels, and lower learning_rate."

    def problems(self) -> list[str]:
        if self.held_out is None or self.held_out.learned <= self.held_out.no_pooling + 0.01:
            return []
        return [
            f"On held-out tasks the learned prior (loss {self.held_out.learned:.3f}) does worse than no pooling "
            f"({self.held_out.no_pooling:.3f}). The tasks may be unrelated or too few, or num_steps too low."
        ]


class _Hyper(NamedTuple):
    family: Any
    log_lam: Scalar | None
    log_noise: Scalar | None


class _Descent(NamedTuple):
    hyper: _Hyper
    local: Any
    held_local: Any
    optimizers: Any


class _State(NamedTuple):
    descent: _Descent
    best: _Hyper
    best_at: Any
    """The index of its tilt weight, and its round."""
    final: _Hyper
    objective: Any
    validation_loss: Any


class Learner(eqx.Module):
    """One descent for each tilt weight, in rounds; for related tasks, one more on all of them."""

    setting: Setting
    inner: Inner
    curriculum: Curriculum
    tilt_weights: Float[Array, "weights"]
    key: Key
    optimizer: Any = eqx.field(static=True)
    num_rounds: int = eqx.field(static=True)
    learn_lam: bool = eqx.field(static=True)
    learn_noise: bool = eqx.field(static=True)

    @property
    def _refits(self) -> bool:
        return self.curriculum.reference is None and self.curriculum.held_out is not None

    @property
    def total_steps(self) -> int:
        return (len(self.tilt_weights) + self._refits) * self.num_rounds

    def _setting(self, hyper: _Hyper, weight: Scalar) -> Setting:
        old = self.setting
        model = old.model
        if hyper.log_noise is not None:
            model = eqx.tree_at(lambda each: each.likelihood.noise_scale, model, jnp.exp(hyper.log_noise))
        lam = old.lam if hyper.log_lam is None else jnp.exp(hyper.log_lam)
        tilt = None if old.tilt_weight is None else weight
        return Setting(eqx.combine(hyper.family, old.family), model, lam, tilt, old.reference, old.like)

    def _local_optimizer(self) -> Any:
        return optax.adam(optax.cosine_decay_schedule(0.1, self.num_rounds * STEPS_PER_ROUND, 0.05), b2=0.99)

    def _fresh(self) -> _Descent:
        setting, held_out = self.setting, self.curriculum.held_out
        log_noise = jnp.log(setting.model.likelihood.noise_scale) if self.learn_noise else None
        hyper = _Hyper(
            trainable(setting.family),
            jnp.log(setting.lam) if self.learn_lam else None,
            log_noise,
        )
        local = self.inner.local(self.key, setting, len(self.curriculum.tasks))
        held = held_out and self.inner.local(self.key, setting, len(held_out.support))
        return strongly_typed(
            _Descent(hyper, local, held, (self.optimizer.init(hyper), self._local_optimizer().init((local, held))))
        )

    @precise_jit
    def start(self) -> _State:
        descent, blank = (
            self._fresh(),
            jnp.full((len(self.tilt_weights), self.num_rounds), jnp.nan, self.setting.lam.dtype),
        )
        return strongly_typed(_State(descent, descent.hyper, jnp.zeros(2, int), descent.hyper, blank, blank))

    def _step(self, key: Key, descent: _Descent, weight: Scalar, included: Array) -> tuple[_Descent, Scalar]:
        tasks, held_out = self.curriculum.tasks, self.curriculum.held_out
        num_rows = jnp.sum(tasks.mask.sum(1), where=included)

        def objective(hyper: _Hyper, local: Any, held: Any) -> tuple[Scalar, Scalar]:
            setting = self._setting(hyper, weight)
            # Dividing by λn gives the bound itself, which is what a learned λ must lower.
            value = jnp.sum(free_energies(key, self.inner, setting, local, tasks), where=included) / (
                setting.lam * num_rows
            )
            if held is None or held_out is None:
                return value, value
            frozen = self._setting(jax.lax.stop_gradient(hyper), weight)
            return value + free_energies(key, self.inner, frozen, held, held_out.support).sum() / num_rows, value

        (hyper_slope, *local_slopes), value = jax.grad(objective, (0, 1, 2), has_aux=True)(*descent[:3])
        hyper_update, hyper_state = self.optimizer.update(hyper_slope, descent.optimizers[0], descent.hyper)
        local_updates, local_state = self._local_optimizer().update(tuple(local_slopes), descent.optimizers[1])
        hyper, local, held = optax.apply_updates(descent[:3], (hyper_update, *local_updates))
        return _Descent(hyper, local, held, (hyper_state, local_state)), value.astype(self.setting.lam.dtype)

    @precise_jit
    def advance(self, state: _State, begin: Any, end: Any) -> _State:
        held_out, patience = self.curriculum.held_out, max(self.num_rounds // 3, 4)

        def one_round(index: Any, state: _State) -> _State:
            phase, count = jnp.divmod(index, self.num_rounds)
            is_refit = phase == len(self.tilt_weights)
            weight = self.tilt_weights[jnp.where(is_refit, state.best_at[0], phase)]
            scores = jnp.nan_to_num(state.validation_loss, nan=jnp.inf)
            stale = (count - scores[phase].argmin() > patience) & (held_out is not None)

            def work(state: _State) -> _State:
                step = lambda descent, key: self._step(key, descent, weight, self.curriculum.training | is_refit)
                keys = jax.random.split(jax.random.fold_in(self.key, count), STEPS_PER_ROUND)
                descent, values = jax.lax.scan(step, choose(count == 0, self._fresh(), state.descent), keys)
                score, better = jnp.asarray(jnp.nan), jnp.asarray(True)
                if held_out is not None:
                    score = query_loss(
                        self.key, self.inner, self._setting(descent.hyper, weight), descent.held_local, held_out
                    )
                    better = ~is_refit & (score < scores.min())
                return _State(
                    descent,
                    choose(better, descent.hyper, state.best),
                    jnp.where(better, jnp.stack([phase, count]), state.best_at),
                    choose(better | is_refit, descent.hyper, state.final),
                    state.objective.at[phase, count].set(values.mean(), mode="drop"),
                    state.validation_loss.at[phase, count].set(score, mode="drop"),
                )

            return jax.lax.cond(jnp.where(is_refit, count > state.best_at[1], stale), lambda state: state, work, state)

        return jax.lax.fori_loop(begin, end, one_round, state)

    def compare(self, state: _State, held_out: HeldOut, *, final: bool) -> Comparison:
        tasks, training, _, reference = self.curriculum
        if reference is None or isinstance(reference, Simulator):
            earlier = Rows(*Tasks(tasks.rows, tasks.mask & (training | final)[:, None]).pooled())
        else:
            earlier = Rows(reference)
        setting = self._setting(state.final if final else state.best, self.tilt_weights[state.best_at[0]])
        # A draw from the learned prior would tell the baselines what it learned, and zeros leave a network stuck.
        init = setting.model.init(self.key) if hasattr(setting.model, "init") else setting.like
        return compare(self.key, self.inner, setting, init, earlier, held_out)

    def trained(self, state: _State, held_out: Comparison | None = None) -> LearnedPrior:
        weight = self.tilt_weights[state.best_at[0]]
        found = self._setting(state.final, weight)
        return LearnedPrior(
            found.family,
            weight,
            found.lam,
            found.model,
            found.reference,
            state.objective,
            state.validation_loss,
            held_out,
        )

    def finish(self, state: _State) -> LearnedPrior:
        held_out = self.curriculum.held_out
        return self.trained(state, held_out and self.compare(state, held_out, final=False))
