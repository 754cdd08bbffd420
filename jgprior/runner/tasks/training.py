"""What the task `fit` adds for a training loop."""

import math
from typing import Any

import jax
import numpy as np

from jgprior._core.batches import count_rows, take_rows
from jgprior.inference.starts import MakeInit
from jgprior.inference.training import COLUMNS, Record, Training
from jgprior.runner.config.schema import Settings
from jgprior.runner.recipes.methods import make_training
from jgprior.runner.recipes.problem import Batches, Problem


def training_for(settings: Settings, batches: Batches, problem: Problem, make_init: MakeInit) -> Training:
    name, _, spare = problem.recipe
    tilts_batch = name in ("jensen_gap", "variance") and problem.reference is None and not spare
    options = {"validation": batches.validation, "tilts_batch": tilts_batch}
    return make_training(settings, count_rows(problem.train), make_init, **options)


def history_of(method: Training, record: Record, unit: float) -> list[dict[str, float]]:
    """One trial's, with its losses in the target's own units."""
    values = np.asarray(record.history, float)[: int(record.rounds)] + np.log([unit, unit, 1])
    steps = method.step_after(np.arange(1, len(values) + 1))
    return [
        {"step": int(step), **dict(zip(COLUMNS, row.tolist(), strict=True))}
        for step, row in zip(steps, values, strict=True)
    ]


def working_floats(method: Training, problem: Problem) -> int:
    """Roughly, those that a step's activations or an evaluation's take."""

    def floats(num_rows: int) -> int:
        rows: Any = take_rows(problem.train, np.zeros(num_rows, int))
        equations = jax.make_jaxpr(lambda rows: problem.model.loss(problem.init, rows))(rows).eqns
        return sum(math.prod(getattr(value.aval, "shape", ())) for each in equations for value in each.outvars)

    batch = min(method.batch_size or math.inf, count_rows(problem.train))
    copies = getattr(method.inner, "num_members", getattr(method.inner, "num_draws", 1))
    evaluated = 0 if method.validation is None else method.validation.count
    return int((floats(3) - floats(2)) * copies * max(2 * batch, evaluated / 4))
