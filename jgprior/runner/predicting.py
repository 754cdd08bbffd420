"""Predictions from a run folder."""

from pathlib import Path

import numpy as np
import pandas as pd

from jgprior import _catalog as catalog
from jgprior.data.cells import Layout
from jgprior.data.encoding import Encoding
from jgprior.data.tables import read_features
from jgprior.errors import InputError, suggest
from jgprior.runner.config import schema
from jgprior.runner.config.building import Trial
from jgprior.runner.execution import devices
from jgprior.runner.report.results import Run

_ROWS_AT_ONCE = 50_000


def _choose_trial(run: Run, wanted: str | None) -> Trial:
    done = {trial.id: trial for trial in run.config.trials if trial.id in run.done.index}
    if wanted is None and len(done) != 1:
        raise InputError(
            f"{run.folder.path} has {len(done)} finished trials. `jgprior status` lists them; choose one with --trial "
            "ID."
        )
    if wanted is not None and wanted not in done:
        raise InputError(f"There is no finished trial {wanted!r}. {suggest(wanted, done)}")
    return done[wanted or next(iter(done))]


def predict_table(
    run: Run, table: Path, layout: Layout, trial_id: str | None, allow_code: bool
) -> tuple[pd.DataFrame, list[str]]:
    """One row per row of the table, in the target's own labels and units; and warnings."""
    trial = _choose_trial(run, trial_id)
    details = run.records[trial.id]["details"]
    if not details.get("encoding"):
        raise InputError("This run fitted no model to a table. Read its θ with jgprior.load_run instead.")
    described, encoding = schema.Model.model_validate(details["model"]), Encoding.from_json(details["encoding"])
    if catalog.is_import_path(described.name) and not allow_code:
        raise InputError(f"This run's model is the code {described.name}. If you trust it, add --allow-code.")
    features, notes = read_features(table, encoding, layout)
    devices.configure(run.config.study.run.model_copy(update={"device": "auto"}))
    import jax

    from jgprior.inference import predict
    from jgprior.runner.recipes.problem import build_model, float_type

    model = build_model(described, encoding.num_features, details["num_classes"])
    thetas = run.thetas(trial.id, like=model.init(jax.random.key(0)))
    blocks = (features.iloc[start : start + _ROWS_AT_ONCE] for start in range(0, len(features), _ROWS_AT_ONCE))
    found = jax.tree.map(
        lambda *parts: np.concatenate(parts),
        *(predict(model, thetas, encoding.inputs(b, float_type())) for b in blocks),
    )
    if any(not np.isfinite(part).all() for part in jax.tree.leaves(found)):
        notes.append("Some predictions are NaN or infinite: their inputs lie far outside the training rows.")
    if found.probabilities is None:
        return pd.DataFrame(
            {
                "prediction": np.float64(found.mean) * encoding.target.scale + encoding.target.mean,
                "sd": found.sd * encoding.target.scale,
            }
        ), notes
    classes = encoding.classes or tuple(map(str, range(found.probabilities.shape[1])))
    probabilities = {f"p_{label}": column for label, column in zip(classes, found.probabilities.T, strict=True)}
    return pd.DataFrame(
        {"prediction": np.array(classes, object)[found.probabilities.argmax(1)], **probabilities}
    ), notes
