"""Training a Gaussian posterior on its own PAC-Bayes-kl certificate."""

import dataclasses
import math
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

from jgprior import priors
from jgprior._core.batches import count_rows, take_rows
from jgprior._core.checks import check_counts, check_range
from jgprior._core.trees import flatten, map_parameters, ravel
from jgprior._core.types import Batch, Key, Scalar, Theta, Vector
from jgprior.bounds import kl_inverse, pac_bayes_kl
from jgprior.errors import InputError
from jgprior.inference import Posterior
from jgprior.inference.geometry import dense_geometry
from jgprior.inference.laplace import check_dense
from jgprior.inference.map import MAP
from jgprior.inference.selection import assign_folds, score_candidates
from jgprior.learning.certificate import Certificate
from jgprior.learning.randomised import BATCH_SIZE, Gaussian, Move, has_closed_form, risk_by_draws, training_risk
from jgprior.learning.risks import Risk
from jgprior.models import Logistic, Model
from jgprior.models.linear import Linear
from jgprior.priors.families import GaussianFamily

Shape = Literal["isotropic", "cov_yx", "jensen_gap"]
_DRAW_SHARE = 0.2
"""The part of δ that pays for estimating the empirical risk by draws."""


class Certifier(eqx.Module):
    delta: float = eqx.field(static=True, default=0.05)
    shape: Shape = eqx.field(static=True, default="isotropic")
    scales: tuple[float, ...] | None = eqx.field(static=True, default=None)
    base_scale: float | None = eqx.field(static=True, default=None)
    num_steps: int = eqx.field(static=True, default=300)
    learning_rate: float = eqx.field(static=True, default=0.03)
    num_draws: int = eqx.field(static=True, default=200_000)
    choices: int = eqx.field(static=True, default=1)
    """Other settings that this one may be picked from."""

    def __check_init__(self) -> None:
        check_range("delta", self.delta, 0, 1, open_ends=True)
        check_range("scales", self.scales or 1, open_ends=True)
        check_counts(num_steps=self.num_steps, num_draws=self.num_draws)
        if self.shape not in Shape.__args__:  # type: ignore[attr-defined]
            raise InputError(f"`shape` must be isotropic, cov_yx or jensen_gap, but got {self.shape!r}.")

    def _base_scale(self, key: Key, model: Model, init: Theta, rows: Batch) -> Any:
        """Chosen inside the prior's rows, which costs the certificate nothing."""
        if self.base_scale or not isinstance(model, Linear) or count_rows(rows) < 20:
            return self.base_scale or 1.0
        folds, scales = assign_folds(key, count_rows(rows), 3), jnp.array([0.1, 0.3, 1.0, 3.0, 10.0])
        make = lambda fold, lam, scale: Posterior(model.loss, priors.Normal(0.0, scale), rows, weights=folds != fold)
        return score_candidates(make, init, folds, 3, jnp.ones(1), scales, MAP()).strength

    @eqx.filter_jit
    def learn_prior(self, key: Key, model: Model, init: Theta, rows: Batch) -> Gaussian:
        """From the prior's rows alone. Any mean is valid, so an unfinished fit only loosens the certificate."""
        base = priors.Normal(map_parameters(jnp.zeros_like, init), self._base_scale(key, model, init, rows))
        method = (
            MAP()
            if isinstance(model, Linear)
            else MAP(optax.adam(optax.cosine_decay_schedule(3e-3, 3000)), 3000, BATCH_SIZE)
        )
        energy = method.energy(Posterior(model.loss, base, rows), init)
        centre = method.position(energy, method.iterate(key, energy))
        prior = Gaussian(centre, jnp.ones_like(centre))
        if self.shape == "jensen_gap":
            check_dense(init, "shape='isotropic'")
            tilted = Posterior.with_jensen_gap(model.loss, base, rows, rows)
            geometry = dense_geometry(key, MAP().energy(tilted, energy.theta(centre)))
            prior = Gaussian(geometry.centre, geometry.root)
        elif self.shape == "cov_yx":
            if type(model) is not Logistic:
                raise InputError("shape='cov_yx' is for logistic regression. Use 'isotropic' or 'jensen_gap'.")
            values, vectors = jnp.linalg.eigh(priors.cov_yx(base, rows, count_rows(rows) / 4).covariance)
            prior = Gaussian(centre, vectors * jnp.sqrt(jnp.maximum(values, 1e-6 * values[-1])))
        # At scale 1, a linear model's logits get unit noise, and any other model's parameters do.
        if isinstance(model, Linear):
            outputs = lambda noise: model.outputs(ravel(init)[1](prior.colour(noise) - prior.centre), rows[0])
            size = jnp.sqrt(jnp.mean(jax.vmap(outputs)(jax.random.normal(key, (64, len(centre)), centre.dtype)) ** 2))
        else:
            size = jnp.sqrt(jnp.sum(prior.root**2) / len(centre))
        return Gaussian(prior.centre, prior.root / jnp.where(size > 0, size, 1))

    def _descend(self, key: Key, objective: Any, like: Vector) -> Move:
        optimizer = optax.adam(optax.cosine_decay_schedule(self.learning_rate, self.num_steps))

        def step(index: Any, state: Any) -> Any:
            update, following = optimizer.update(
                jax.grad(objective)(state[0], jax.random.fold_in(key, index)), state[1]
            )
            return optax.apply_updates(state[0], update), following

        start = Move(jnp.zeros_like(like), jnp.zeros_like(like))
        return jax.lax.fori_loop(0, self.num_steps, step, (start, optimizer.init(start)))[0]

    @eqx.filter_jit
    def train(self, key: Key, risk: Risk, like: Theta, unit_prior: Gaussian, rows: Batch, origin: str) -> Certificate:
        """`origin` says where the prior came from: a `split`, `outside`, or these `same` rows."""
        model, m, unravel = risk.model, count_rows(rows), ravel(like)[1]
        default = (1.0,) if origin == "outside" else (0.05, 0.7) if isinstance(model, Linear) else (0.01, 0.03, 0.1)
        scales, closed_form = self.scales or default, has_closed_form(risk)
        delta = self.delta * (1 if closed_form else 1 - _DRAW_SHARE)
        bound = lambda empirical, kl: pac_bayes_kl(empirical, kl, m, delta, choices=len(scales) * self.choices)
        train_key, choice_key, draw_key = jax.random.split(key, 3)

        def fit(scale: Scalar) -> tuple[Any, Scalar, Scalar]:
            prior = Gaussian(unit_prior.centre, scale * unit_prior.root)
            empirical = training_risk(risk, like, prior, rows)
            move = self._descend(train_key, lambda move, key: bound(empirical(move, key), move.kl), prior.centre)
            if closed_form:
                found = empirical(move, choice_key)
            else:
                found = risk_by_draws(choice_key, risk, like, prior.moved(move), rows, 1)[0]
            return move, found, bound(jnp.minimum(found, 1), move.kl)

        candidates = jnp.array(scales, unit_prior.centre.dtype)
        fits = jax.lax.map(fit, candidates)
        best = jnp.argmin(jnp.nan_to_num(fits[2], nan=jnp.inf))
        move, empirical, _ = take_rows(fits, best)
        prior = Gaussian(unit_prior.centre, candidates[best] * unit_prior.root)
        in_range = jnp.isfinite(empirical)
        if not closed_form:  # fresh draws, so that the choice above has not seen them
            passes = -(-self.num_draws // m)
            mean, in_range = risk_by_draws(draw_key, risk, like, prior.moved(move), rows, passes)
            empirical = kl_inverse(mean, math.log(2 * self.choices / (self.delta * _DRAW_SHARE)) / (passes * m))
        rounded_up = 1 + 256 * jnp.finfo(prior.centre.dtype).eps  # covers the rounding of the two sums
        empirical, kl = jnp.minimum(empirical * rounded_up, 1), move.kl * rounded_up
        majority = None
        if risk.name == "error":
            majority = 1 - jnp.unique_counts(rows[1], size=m, fill_value=-1).counts.max() / m
        return Certificate(
            risk_bound=risk.unit * bound(empirical, kl),
            empirical_risk=risk.unit * empirical,
            kl=kl,
            posterior=prior.moved(move).as_prior(like),
            prior=prior.as_prior(like),
            holdout_risk=risk.unit * risk(unravel(prior.centre), rows).mean(),
            majority_error=majority,
            in_range=in_range,
            m=m,
            delta=self.delta,
            choices=len(scales) * self.choices,
            kind="objective" if origin == "same" else "certificate",
            loss=risk.name,
            unit=risk.unit,
            outside_prior=origin == "outside",
        )

    def certify_rows(
        self, key: Key, risk: Risk, init: Theta, prior_rows: Batch, rows: Batch, *, same: bool = False
    ) -> Certificate:
        prior_key, key = jax.random.split(key)
        prior = self.learn_prior(prior_key, risk.model, init, prior_rows)
        if has_closed_form(risk):  # a rehearsal on the prior's rows moves its mean from the log-loss to the error
            rehearsal = dataclasses.replace(self, scales=(0.7,)).train(prior_key, risk, init, prior, prior_rows, "same")
            prior = prior._replace(centre=flatten(rehearsal.posterior.loc))
        return self.train(key, risk, init, prior, rows, "same" if same else "split")

    def certify_outside(self, key: Key, risk: Risk, init: Theta, prior: Any, rows: Batch) -> Certificate:
        prior = prior.as_gaussian() if isinstance(prior, GaussianFamily) else prior
        if not isinstance(prior, priors.Normal | priors.MultivariateNormal):
            raise InputError(
                f"A certificate needs an exact KL, so its prior must be one Gaussian, not a {type(prior).__name__}."
            )
        prior.log_prob(init)  # checks the shapes
        return self.train(key, risk, init, Gaussian.of(prior, init), rows, "outside")
