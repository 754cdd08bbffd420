"""What `inference:` names."""

from typing import Any

from jgprior import _catalog as catalog
from jgprior._core.checks import as_float
from jgprior.errors import InputError
from jgprior.inference.ensemble import Ensemble
from jgprior.inference.laplace import Laplace
from jgprior.inference.map import MAP, Newton
from jgprior.inference.mclmc import MCLMC
from jgprior.inference.method import Method
from jgprior.inference.nuts import NUTS
from jgprior.inference.sgmcmc import SGMCMC
from jgprior.inference.starts import MakeInit
from jgprior.inference.training import Training
from jgprior.inference.vi import VI
from jgprior.runner.config import schema
from jgprior.runner.recipes.optimizers import make_recipe

_EVALUATIONS, _MOST_EPOCH_EVALUATIONS, MAX_EVALUATIONS = 50, 200, 100_000
_TRAINING_KEYS = {"name", *schema.Trained.model_fields}


def _map(inference: schema.MAP, num_steps: int, trains: bool) -> MAP:
    has_rate = inference.learning_rate != schema.MAP().learning_rate
    if inference.optimizer is None and not (trains or has_rate):
        return MAP(None, num_steps, inference.batch_size)
    recipe, rate = make_recipe(inference, num_steps), as_float(inference.learning_rate)
    return MAP(recipe, num_steps, inference.batch_size, learning_rate=rate)


def make_training(settings: schema.Settings, num_rows: int, make_init: MakeInit, **options: Any) -> Training:
    inference: Any = settings.inference
    an_epoch = -(-num_rows // (inference.batch_size or num_rows))
    inner = make_method(inference, make_init, trains=True, num_steps=inference.epochs and inference.epochs * an_epoch)
    usual = -(-inner.total_steps // _EVALUATIONS)
    if inference.epochs:
        usual = an_epoch * -(-inference.epochs // _MOST_EPOCH_EVALUATIONS)
    eval_every = min(inference.eval_every or usual, inner.total_steps)
    if inner.total_steps > MAX_EVALUATIONS * eval_every:
        raise InputError(f"A history is limited to {MAX_EVALUATIONS:,} rows. Raise inference.eval_every.")
    return Training(inner, eval_every, bool(inference.epochs), patience=inference.patience, **options)


def make_method(
    inference: schema.Inference, make_init: MakeInit = None, *, trains: bool = False, num_steps: int | None = None
) -> Method:
    options: dict[str, Any] = inference.model_dump(exclude=_TRAINING_KEYS)
    match inference:
        case schema.Ensemble():
            member = _map(inference, num_steps or inference.max_steps, trains)
            return Ensemble(member, inference.num_members, make_init, inference.objective)
        case schema.MAP():
            return _map(inference, num_steps or inference.max_steps, trains)
        case schema.Newton():
            return Newton(**options)
        case schema.Laplace():
            return Laplace(
                inference.name == "laplace_diagonal", last_layer=inference.name == "laplace_last_layer", **options
            )
        case schema.VI():
            options |= {
                "num_steps": num_steps or inference.num_steps,
                "learning_rate": as_float(inference.learning_rate),
            }
            recipe = make_recipe(inference, options["num_steps"]) if trains else None
            return VI(inference.name == "vi_full_rank", **options, optimizer=recipe)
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
