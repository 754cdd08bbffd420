"""Training a Gaussian posterior on its own PAC-Bayes-kl certificate."""

import dataclasses
import functools
import math
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.special import logit

from jgprior import _defaults as defaults
from jgprior import priors
from jgprior._core.batches import Rows, count_rows, take_rows
from jgprior._core.checks import check_counts, check_range
from jgprior._core.gaussian import Gaussian
from jgprior._core.loops import counted_loop
from jgprior._core.precision import precise_jit
from jgprior._core.resuming import resumable
from jgprior._core.trees import flatten, map_parameters, ravel
from jgprior._core.types import Batch, Key, Scalar, Theta, Vector
from jgprior.bounds import catoni, kl_inverse, pac_bayes_kl
from jgprior.certificates.certificate import Certificate
from jgprior.certificates.randomised import (
    BATCH_SIZE,
    Move,
    has_closed_form,
    mean_of,
    moved,
    risk_by_draws,
    training_risk,
)
from jgprior.certificates.risks import Risk, majority_error
from jgprior.certificates.units import repeated_share, shares_of
from jgprior.errors import InputError
from jgprior.inference import Posterior
from jgprior.inference.geometry import dense_geometry
from jgprior.inference.laplace import as_prior, check_dense
from jgprior.inference.map import MAP, suited
from jgprior.inference.selection import assign_folds, score_candidates
from jgprior.models.base import trait

Shape = Literal["isotropic", "cov_yx", "jensen_gap"]
_DRAW_SHARE = 0.2
"""The part of δ that pays for estimating the empirical risk by draws."""
_EXPECTED_KL = 1.0
_NETWORK_TRAINING = MAP(optax.adam(optax.cosine_decay_schedule(3e-3, 3000)), 3000, BATCH_SIZE)


class Certifier(eqx.Module):
    delta: float = eqx.field(static=True, default=defaults.DELTA)
    shape: Shape = eqx.field(static=True, default="isotropic")
    scales: tuple[float, ...] | None = eqx.field(static=True, default=None)
    base_scale: float | None = eqx.field(static=True, default=None)
    num_steps: int = eqx.field(static=True, default=defaults.Certify.num_steps)
    learning_rate: float = eqx.field(static=True, default=defaults.Certify.learning_rate)
    num_draws: int = eqx.field(static=True, default=defaults.Certify.num_draws)
    choices: int = eqx.field(static=True, default=1)
    """Other settings that this one may be picked from."""
    num_averaged: int = eqx.field(static=True, default=defaults.NUM_AVERAGED)
    saw_data: bool = eqx.field(static=True, default=False)
    expected_risk: Scalar | np.ndarray | None = None
    """The risk on earlier groups. It fixes λ in advance, which allows Catoni's bound."""

    def __check_init__(self) -> None:
        check_range("delta", self.delta, 0, 1, open_ends=True)
        check_range("scales", self.scales or 1, open_ends=True)
        check_counts(num_steps=self.num_steps, num_draws=self.num_draws)
        if self.shape not in Shape.__args__:  # type: ignore[attr-defined]
            raise InputError(f"`shape` must be isotropic, cov_yx or jensen_gap, but got {self.shape!r}.")

    @precise_jit
    def _base_scale(self, key: Key, model: Any, init: Theta, rows: Batch) -> Any:
        """Chosen inside the prior's rows, which costs the certificate nothing."""
        if self.base_scale or not trait(model, "is_linear") or count_rows(rows) < 20:
            return jnp.asarray(self.base_scale or 1.0)
        folds, scales = assign_folds(key, count_rows(rows), 3), jnp.array([0.1, 0.3, 1.0, 3.0, 10.0])
        make = lambda fold, lam, scale: Posterior(model.loss, priors.Normal(0.0, scale), rows, weights=folds != fold)
        return score_candidates(make, init, folds, 3, jnp.ones(1), scales, MAP()).strength

    def learn_prior(self, key: Key, model: Any, init: Theta, rows: Batch) -> Gaussian:
        """From the prior's rows alone. Any mean is valid, so an unfinished fit only loosens the certificate."""
        base = priors.Normal(map_parameters(jnp.zeros_like, init), self._base_scale(key, model, init, rows))
        method = MAP() if trait(model, "is_linear") else _NETWORK_TRAINING
        posterior = Posterior(model.loss, base, rows)
        method = suited(method, posterior, init)
        energy = method.energy(posterior, init)
        start, advance = lambda: method.start(key, energy), functools.partial(method.advance, energy)
        state = resumable("prior", (key, energy), start, advance, method.total_steps)
        return self._shaped(key, model, init, rows, base, method.position(energy, state))

    @precise_jit
    def _shaped(self, key: Key, model: Any, init: Theta, rows: Batch, base: Any, centre: Vector) -> Gaussian:
        prior = Gaussian(centre, jnp.ones_like(centre))
        if self.shape == "jensen_gap":
            check_dense(init, "shape='isotropic'")
            tilted = Posterior.with_jensen_gap(model.loss, base, rows, rows)
            geometry = dense_geometry(key, MAP().energy(tilted, ravel(init)[1](centre)))
            prior = Gaussian(geometry.centre, geometry.root)
        elif self.shape == "cov_yx":
            if not trait(model, "has_linear_margin"):
                raise InputError("shape='cov_yx' is for logistic regression. Use 'isotropic' or 'jensen_gap'.")
            values, vectors = jnp.linalg.eigh(priors.cov_yx(base, rows, count_rows(rows) / 4).covariance)
            prior = Gaussian(centre, vectors * jnp.sqrt(jnp.maximum(values, 1e-6 * values[-1])))
        # At scale 1, a linear model's logits get unit noise, and any other model's parameters do.
        if trait(model, "is_linear"):
            outputs = lambda noise: model.outputs(ravel(init)[1](prior.offset(noise)), rows[0])
            size = jnp.sqrt(jnp.mean(jax.vmap(outputs)(jax.random.normal(key, (64, len(centre)), centre.dtype)) ** 2))
        else:
            size = jnp.sqrt(jnp.sum(prior.root**2) / len(centre))
        return Gaussian(prior.centre, prior.root / jnp.where(size > 0, size, 1))

    def _optimizer(self) -> Any:
        return optax.adam(optax.cosine_decay_schedule(self.learning_rate, self.num_steps))

    @eqx.filter_jit
    def _start(self, like: Vector, count: int) -> Any:
        moves = Move(*jnp.zeros((2, count, len(like)), like.dtype))
        return moves, jax.vmap(self._optimizer().init)(moves)

    def _objective(self, risk: Risk, m: int, num_scales: int) -> Any:
        delta = self.delta * (1 if has_closed_form(risk) else 1 - _DRAW_SHARE)
        return lambda empirical, kl: self._bound(empirical, kl, m, delta, num_scales * self.choices)

    @precise_jit
    def _descend(
        self, key: Key, risk: Risk, like: Theta, unit_prior: Gaussian, rows: Rows, m: int, scales: Any, *steps: Any
    ) -> Any:
        """`steps` are the state, with a move for each scale of the prior, and where to begin and end."""
        bound, (state, begin, end) = self._objective(risk, m, len(scales)), steps

        def descend(arguments: Any) -> Any:
            empirical = training_risk(risk, like, Gaussian(unit_prior.centre, arguments[0] * unit_prior.root), rows)

            def step(index: Any, state: Any) -> Any:
                objective = lambda move: bound(empirical(move, jax.random.fold_in(key, index)), move.kl)
                update, following = self._optimizer().update(jax.grad(objective)(state[0]), state[1])
                return optax.apply_updates(state[0], update), following

            return counted_loop(begin, end, step, arguments[1])

        return jax.lax.map(descend, (scales, state))

    def _bound(self, empirical: Any, kl: Any, m: int, delta: float, choices: int) -> Scalar:
        if self.expected_risk is None:
            return pac_bayes_kl(empirical, kl, m, delta, choices=choices)
        # The best rate for the risk that the old groups lead one to expect, and a KL of a few nats.
        expected = jnp.clip(self.expected_risk, 0.5 / m, 0.5)
        best = jnp.minimum(kl_inverse(expected, (_EXPECTED_KL + math.log(choices / delta)) / m), 0.99)
        return catoni(empirical, kl, m, delta, logit(best) - logit(expected), choices=choices)

    def _by_draws(self, key: Key, risk: Risk, like: Theta, q: Gaussian, rows: Rows) -> tuple[Scalar, Any]:
        """The empirical risk, raised so that it is too low with no more than its share of δ."""
        passes = -(-self.num_draws // rows.count)
        mean, in_range = risk_by_draws(key, risk, like, q, rows, passes)
        budget = math.log(2 * self.choices / (self.delta * _DRAW_SHARE)) / (passes * rows.count)
        return kl_inverse(mean, budget), in_range

    def _plain_bound(self, empirical: Scalar, kl: Scalar, m: int, choices: int) -> Scalar:
        """For the mean risk of the stored draws, which are only a sample of the posterior."""
        bound = pac_bayes_kl(empirical, kl, m, self.delta * (1 - 2 * _DRAW_SHARE), choices=choices)
        return kl_inverse(bound, math.log(self.choices / (self.delta * _DRAW_SHARE)) / self.num_averaged)

    def train(
        self, key: Key, risk: Risk, like: Theta, unit_prior: Gaussian, rows: Rows, m: int, origin: str
    ) -> Certificate:
        """The rows make up m units. The prior came from a `split`, from `outside`, or from these `same` rows."""
        default = (
            (1.0,) if origin == "outside" else (0.05, 0.7) if trait(risk.model, "is_linear") else (0.01, 0.03, 0.1)
        )
        scales, keys = np.array(self.scales or default, unit_prior.centre.dtype), jax.random.split(key, 3)
        inputs, start = (risk, like, unit_prior, rows, m, scales), lambda: self._start(unit_prior.centre, len(scales))
        advance = functools.partial(self._descend, keys[0], *inputs)
        moves = resumable("certificate", (key, inputs), start, advance, self.num_steps)[0]
        return self._certificate(keys[1:], *inputs, moves, origin)

    @precise_jit
    def _certificate(
        self,
        keys: Key,
        risk: Risk,
        like: Theta,
        unit_prior: Gaussian,
        rows: Rows,
        m: int,
        candidates: Any,
        moves: Move,
        origin: str,
    ) -> Certificate:
        closed_form, unravel, (choice_key, draw_key) = has_closed_form(risk), ravel(like)[1], keys
        bound, choices = self._objective(risk, m, len(candidates)), len(candidates) * self.choices

        def score(arguments: Any) -> tuple[Any, Scalar, Scalar]:
            prior, move = Gaussian(unit_prior.centre, arguments[0] * unit_prior.root), arguments[1]
            if closed_form:
                measured = training_risk(risk, like, prior, rows)(move, choice_key)
            else:
                measured = risk_by_draws(choice_key, risk, like, moved(prior, move), rows, 1)[0]
            return move, measured, bound(jnp.minimum(measured, 1), move.kl)

        fits = jax.lax.map(score, (candidates, moves))
        best = jnp.argmin(jnp.nan_to_num(fits[2], nan=jnp.inf))
        move, empirical, _ = take_rows(fits, best)
        prior = Gaussian(unit_prior.centre, candidates[best] * unit_prior.root)
        q, in_range = moved(prior, move), jnp.isfinite(empirical)
        if not closed_form:  # fresh draws, so that the choice above has not seen them
            empirical, in_range = self._by_draws(draw_key, risk, like, q, rows)
        rounded_up = 1 + 256 * jnp.finfo(prior.centre.dtype).eps  # covers the rounding of the two sums
        empirical, kl = jnp.minimum(empirical * rounded_up, 1), move.kl * rounded_up
        plain = None
        if closed_form:  # the average is the majority vote, which errs only where half the draws do
            plain = jnp.minimum(2 * bound(empirical, kl), 1)
        elif risk.name == "log_loss":  # convex, so the average does no worse than its draws
            plain = risk.unit * self._plain_bound(empirical, kl, m, choices)
        elif risk.name == "error":
            margin = self._by_draws(draw_key, dataclasses.replace(risk, name="margin"), like, q, rows)[0]
            plain = jnp.minimum(2 * self._plain_bound(jnp.minimum(margin * rounded_up, 1), kl, m, choices), 1)
        return Certificate(
            risk_bound=risk.unit * bound(empirical, kl),
            empirical_risk=risk.unit * empirical,
            kl=kl,
            posterior=as_prior(q, like),
            prior=as_prior(prior, like),
            holdout_risk=risk.unit * mean_of(risk(unravel(prior.centre), rows.batch), rows),
            majority_error=majority_error(rows.batch[1], rows.weights) if risk.name == "error" else None,
            plain_bound=plain,
            in_range=in_range,
            m=m,
            delta=self.delta,
            choices=choices,
            kind="objective" if origin == "same" or self.saw_data else "certificate",
            loss=risk.name,
            unit=risk.unit,
            grouped=rows.weights is not None,
            num_averaged=self.num_averaged,
            is_symmetric=closed_form,
            outside_prior=origin == "outside",
            own_start=origin == "split" and not trait(risk.model, "starts_afresh"),
            inequality="PAC-Bayes-kl" if self.expected_risk is None else "Catoni's bound",
        )

    def certify_rows(
        self,
        key: Key,
        risk: Risk,
        init: Theta,
        prior_rows: Batch,
        rows: Batch,
        groups: Any = None,
        *,
        same: bool = False,
    ) -> Certificate:
        prior_key, key = jax.random.split(key)
        prior = self.learn_prior(prior_key, risk.model, init, prior_rows)
        if has_closed_form(risk):  # a rehearsal on the prior's rows moves its mean from the log-loss to the error
            rehearser = dataclasses.replace(self, scales=(0.7,))
            rehearsal = rehearser.train(prior_key, risk, init, prior, *_units(prior_rows, None), "same")
            prior = Gaussian(flatten(rehearsal.posterior.loc), prior.root)
        trained = self.train(key, risk, init, prior, *_units(rows, groups), "same" if same else "split")
        return dataclasses.replace(trained, repeated_share=repeated_share(rows, None if same else prior_rows))

    def certify_outside(
        self, key: Key, risk: Risk, init: Theta, prior: Any, rows: Batch, groups: Any = None
    ) -> Certificate:
        if not hasattr(prior, "flat_gaussian"):
            raise InputError(
                f"A certificate needs an exact KL, so its prior must be one Gaussian, not a {type(prior).__name__}. "
                "The hold-out method takes any prior."
            )
        prior.log_prob(init)  # checks the shapes
        gaussian = jax.tree.map(lambda leaf: jnp.asarray(leaf, flatten(init).dtype), prior.flat_gaussian(init))
        trained = self.train(key, risk, init, gaussian, *_units(rows, groups), "outside")
        return dataclasses.replace(trained, repeated_share=repeated_share(rows))


def _units(batch: Batch, groups: Any) -> tuple[Rows, int]:
    shares: Any
    shares, m = (None, count_rows(batch)) if groups is None else shares_of(groups)
    return Rows(batch, shares), m
