"""The descent on a prior's parameters, as a state that can be paused and resumed."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jgprior._core.batches import Rows, take_rows
from jgprior._core.checks import is_concrete
from jgprior._core.precision import precise_jit
from jgprior._core.trees import choose, take_sample
from jgprior._core.types import Key, Scalar
from jgprior.grouped.fitting.convergence import Convergence
from jgprior.inference.method import strongly_typed
from jgprior.learning.comparison import Comparison, compare, compare_last_layer
from jgprior.learning.heads import OfLastLayer
from jgprior.learning.hyper import Hyper, Shared
from jgprior.learning.inner import Inner, free_energies, held_out_loss
from jgprior.learning.learned import LearnedPrior
from jgprior.learning.setting import Setting
from jgprior.learning.tasks import Curriculum, HeldOut, Tasks
from jgprior.models.simulators import Simulator

STEPS_PER_ROUND = 25
_SETTLED = 0.01
"""Nats a row."""
_SLIGHT_SHARE = 0.1


class _Descent(NamedTuple):
    hyper: Hyper
    local: Any
    held_local: Any
    optimizers: Any


class LearnerState(NamedTuple):
    descent: _Descent
    best: Hyper
    best_at: Any
    """The index of its tilt weight, and its round."""
    final: Hyper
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

    def _setting(self, hyper: Hyper, weight: Scalar) -> Setting:
        return hyper.into(self.setting, weight)

    def _local_optimizer(self) -> Any:
        return optax.adam(optax.cosine_decay_schedule(0.1, self.num_rounds * STEPS_PER_ROUND, 0.05), b2=0.99)

    def _fresh(self) -> _Descent:
        setting, held_out = self.setting, self.curriculum.held_out
        hyper = Hyper.of(setting, learn_lam=self.learn_lam, learn_noise=self.learn_noise)
        local = self.inner.local(self.key, setting, len(self.curriculum.tasks))
        held = held_out and self.inner.local(self.key, setting, len(held_out.support))
        return strongly_typed(
            _Descent(hyper, local, held, (self.optimizer.init(hyper), self._local_optimizer().init((local, held))))
        )

    @precise_jit
    def start(self) -> LearnerState:
        descent, unscored = (
            self._fresh(),
            jnp.full((len(self.tilt_weights), self.num_rounds), jnp.nan, self.setting.lam.dtype),
        )
        return strongly_typed(
            LearnerState(descent, descent.hyper, jnp.zeros(2, int), descent.hyper, unscored, unscored)
        )

    def _step(self, key: Key, descent: _Descent, weight: Scalar, included: Array) -> tuple[_Descent, Scalar]:
        tasks, held_out = self.curriculum.tasks, self.curriculum.held_out
        count = self.inner.tasks_a_step(tasks)
        if count < len(tasks):
            key, choice_key = jax.random.split(key)
            chosen = jax.lax.top_k(jax.random.uniform(choice_key, included.shape) + included, count)[1]
            tasks, included = take_rows((tasks, included), chosen)
        num_rows = jnp.sum(tasks.mask.sum(1), where=included)

        def objective(hyper: Hyper, local: Any, held: Any) -> tuple[Scalar, Scalar]:
            setting = self._setting(hyper, weight)
            # Dividing by λn gives the bound itself, which is what a learned λ must lower.
            value = jnp.sum(free_energies(key, self.inner, setting, local, tasks), where=included) / (
                setting.lam * num_rows
            )
            if held is None or held_out is None:
                return value, value
            frozen = self._setting(jax.lax.stop_gradient(hyper), weight)
            return value + free_energies(key, self.inner, frozen, held, held_out.support).sum() / num_rows, value

        (hyper_gradient, *local_gradients), value = jax.grad(objective, (0, 1, 2), has_aux=True)(*descent[:3])
        hyper_update, hyper_state = self.optimizer.update(hyper_gradient, descent.optimizers[0], descent.hyper)
        local_updates, local_state = self._local_optimizer().update(tuple(local_gradients), descent.optimizers[1])
        hyper, local, held = optax.apply_updates(descent[:3], (hyper_update, *local_updates))
        # A task whose fit fails has no gradient. That step is skipped, and reported as infinite.
        is_finite = jnp.isfinite(value + optax.tree.norm((hyper_gradient, local_gradients)))
        following = choose(is_finite, _Descent(hyper, local, held, (hyper_state, local_state)), descent)
        return following, jnp.where(is_finite, value, jnp.inf).astype(self.setting.lam.dtype)

    @precise_jit
    def advance(self, state: LearnerState, begin: Any, end: Any) -> LearnerState:
        held_out, patience = self.curriculum.held_out, max(self.num_rounds // 3, 4)

        def one_round(index: Any, state: LearnerState) -> LearnerState:
            phase, count = jnp.divmod(index, self.num_rounds)
            is_refit = phase == len(self.tilt_weights)
            weight = self.tilt_weights[jnp.where(is_refit, state.best_at[0], phase)]
            scores = jnp.nan_to_num(state.validation_loss, nan=jnp.inf)
            stale = (count - scores[phase].argmin() > patience) & (held_out is not None)

            def work(state: LearnerState) -> LearnerState:
                step = lambda descent, key: self._step(key, descent, weight, self.curriculum.training | is_refit)
                keys = jax.random.split(jax.random.fold_in(self.key, count), STEPS_PER_ROUND)
                descent, values = jax.lax.scan(step, choose(count == 0, self._fresh(), state.descent), keys)
                score, better = jnp.asarray(jnp.nan), jnp.asarray(True)
                if held_out is not None:
                    score = held_out_loss(
                        self.key, self.inner, self._setting(descent.hyper, weight), descent.held_local, held_out
                    )
                    better = ~is_refit & (score < scores.min())
                is_taken = jnp.isfinite(values)
                mean = jnp.where(is_taken.mean() > 0.5, jnp.mean(values, where=is_taken), jnp.inf)
                return LearnerState(
                    descent,
                    choose(better, descent.hyper, state.best),
                    jnp.where(better, jnp.stack([phase, count]), state.best_at),
                    choose(better | is_refit, descent.hyper, state.final),
                    state.objective.at[phase, count].set(mean, mode="drop"),
                    state.validation_loss.at[phase, count].set(score, mode="drop"),
                )

            return jax.lax.cond(jnp.where(is_refit, count > state.best_at[1], stale), lambda state: state, work, state)

        return jax.lax.fori_loop(begin, end, one_round, state)

    def compare(self, state: LearnerState, held_out: HeldOut, *, final: bool) -> Comparison:
        tasks, training, _, reference = self.curriculum
        if reference is None or isinstance(reference, Simulator):
            earlier = Rows(*Tasks(tasks.rows, tasks.mask & (training | final)[:, None]).pooled())
        else:
            earlier = Rows(reference)
        setting = self._setting(state.final if final else state.best, self.tilt_weights[state.best_at[0]])
        if isinstance(self.inner, OfLastLayer):
            return compare_last_layer(self.key, self.inner, setting, self.setting, earlier, held_out, self.learn_noise)
        # A draw from the learned prior would tell the baselines what it learned, and zeros leave a network stuck.
        init = setting.init(self.key)
        init = take_sample(self.setting.family.sample(jax.random.key(0), 1), 0) if init is None else init
        shared = Shared.of(setting.model, self.learn_noise)
        return compare(self.key, self.inner, setting, init, earlier, held_out, shared)

    def _convergence(self, state: LearnerState) -> Convergence:
        """Held-out tasks stopped it, or its objective hardly fell in the last third of the rounds."""
        phase, best_round = np.asarray(state.best_at)
        trace = np.asarray(state.objective)[phase]
        has_failed = np.isinf(trace).any()
        trace, third = trace[np.isfinite(trace)], self.num_rounds // 3
        converged = (
            self.curriculum.held_out is not None
            and bool(len(trace))
            and best_round < self.num_rounds - 1 - max(third, 1)
        )
        if not converged and third > 1 and len(trace) == self.num_rounds:
            noise = np.abs(np.diff(trace[-third - 1 :], 2)).mean()
            # A network's body gains a little for as long as it is trained.
            slight = _SLIGHT_SHARE * (trace[0] - trace[-1]) if isinstance(self.inner, OfLastLayer) else 0
            converged = trace[-third - 1] - trace[-1] < max(_SETTLED, 3 * noise, slight)
        return Convergence(
            bool(converged and not has_failed), len(trace) * STEPS_PER_ROUND, np.nan, np.nan, 0, (), 1, 0.0
        )

    def trained(self, state: LearnerState, held_out: Comparison | None = None) -> LearnedPrior:
        weight = self.tilt_weights[state.best_at[0]]
        learned = self._setting(state.final, weight)
        return LearnedPrior(
            learned.family,
            weight,
            learned.lam,
            learned.model,
            learned.reference,
            state.objective,
            state.validation_loss,
            held_out,
            self._convergence(state) if is_concrete(state) else None,
            has_learned_noise=self.learn_noise,
        )

    def finish(self, state: LearnerState) -> LearnedPrior:
        held_out = self.curriculum.held_out
        return self.trained(state, held_out and self.compare(state, held_out, final=False))
