"""What `inference:` names."""

import functools
from typing import Any

import optax

from jgprior import _catalog as catalog
from jgprior.errors import InputError, suggest
from jgprior.inference.ensemble import Ensemble
from jgprior.inference.laplace import Laplace
from jgprior.inference.map import MAP, Newton
from jgprior.inference.mclmc import MCLMC
from jgprior.inference.method import Method
from jgprior.inference.nuts import NUTS
from jgprior.inference.sgmcmc import SGMCMC
from jgprior.inference.starts import MakeInit
from jgprior.inference.vi import VI
from jgprior.runner.config import schema

_OPTIMIZERS = (
    "adabelief",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "amsgrad",
    "lamb",
    "lion",
    "nadam",
    "radam",
    "rmsprop",
    "sgd",
    "yogi",
)


@functools.cache  # an equal config must give the same object, or jit would compile again
def _map(optimizer: str | None, learning_rate: float, max_steps: int, batch_size: int | None) -> MAP:
    if optimizer is None:
        return MAP(None, max_steps, batch_size)
    if optimizer not in _OPTIMIZERS:
        raise InputError(f"There is no optimizer {optimizer!r}. {suggest(optimizer, _OPTIMIZERS)}")
    return MAP(getattr(optax, optimizer)(optax.cosine_decay_schedule(learning_rate, max_steps)), max_steps, batch_size)


def make_method(inference: schema.Inference, make_init: MakeInit = None) -> Method:
    options: dict[str, Any] = inference.model_dump(exclude={"name"})
    match inference:
        case schema.Ensemble():
            num_members, objective = options.pop("num_members"), options.pop("objective")
            return Ensemble(_map(**options), num_members, make_init, objective)
        case schema.MAP():
            return _map(**options)
        case schema.Newton():
            return Newton(**options)
        case schema.Laplace():
            return Laplace(
                inference.name == "laplace_diagonal", last_layer=inference.name == "laplace_last_layer", **options
            )
        case schema.VI():
            return VI(inference.name == "vi_full_rank", **options)
        case schema.NUTS():
            return NUTS(**options)
        case schema.MCLMC():
            return MCLMC(**options, make_init=make_init)
    return SGMCMC(**options)


def make_plan(settings: schema.Settings) -> Any:
    from jgprior.certificates.certifier import Certifier
    from jgprior.estimators.fits.certifying import Plan

    options = settings.certify
    training = options.model_dump(include={"shape", "base_scale", "num_steps", "learning_rate", "num_draws"})
    certifier = Certifier(
        settings.delta,
        scales=tuple(options.scales) or None,
        choices=settings.choices,
        num_averaged=settings.draws,
        **training,
    )
    rest = options.model_dump(
        include={"method", "prior_fraction", "test_fraction", "floor", "reuse_rows", "independent"}
    )
    loss = catalog.resolve(options.loss) if catalog.is_import_path(options.loss) else options.loss
    return Plan(
        certifier,
        seed=settings.seed,
        has_prior=bool(settings.prior.file),
        loss=loss,
        n=settings.data.n,
        test=settings.data.test,
        **rest,
    )


def make_spec(settings: schema.Settings) -> Any:
    """What `estimators.learn_prior` would be asked."""
    from jgprior.estimators.inputs.curves import CurveSpec
    from jgprior.estimators.spec import Spec

    learn = settings.learn
    function = catalog.resolve(learn.curve) if learn.curve else None
    return Spec(
        likelihood=settings.likelihood,
        n=learn.task_rows or Spec.n,
        network="default" if learn.flexible else None,
        varying=learn.varying,
        center_scale=learn.center_scale,
        spread_scale=learn.spread_scale,
        vague=learn.vague,
        tilt_weight=learn.tilt_weight,
        num_steps=learn.num_steps if learn.method == "descent" else None,
        levels=settings.data.levels,
        seed=settings.seed,
        time=learn.time,
        time_origin=learn.time_origin,
        warp=learn.warp,
        curve=None
        if settings.prior.file and not learn.start
        else CurveSpec.of(function, learn.start, learn.covariates, learn.curve),
    )
