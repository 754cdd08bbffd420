"""What `data:` names: a data set or a simulator."""

import dataclasses
import functools
import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jgprior import _catalog as catalog
from jgprior.data import frames, named
from jgprior.data.cells import Layout
from jgprior.data.dataset import Dataset, Split, split_rows
from jgprior.data.encoding import Encoding
from jgprior.data.tables import read_table
from jgprior.errors import InputError
from jgprior.models import Simulator, likelihoods
from jgprior.runner.config.building import digest, naming_keys
from jgprior.runner.config.schema import Data, Settings
from jgprior.runner.recipes import prior_files

Source = Dataset | Simulator
_SPLIT_KEYS = {"n", "test", "pool", "train_on_pool", "split_groups", "validation"}


def load_source(settings: Settings) -> Source:
    encoding = prior_files.stored_encoding(settings) if settings.data.is_table else None
    is_judged = settings.task == "certify" and settings.data.is_table
    return _load(
        settings.data.model_dump_json(exclude=_SPLIT_KEYS),
        encoding,
        settings.likelihood,
        _Judges(settings) if is_judged else None,
        settings._imputes,
    )


def split_source(settings: Settings, source: Dataset) -> tuple[Split, np.ndarray]:
    """And the validation rows. They come out of the training rows, so the test rows stay the same."""
    data, groups = settings.data, None if settings.data.split_groups else source.groups
    n = None if data.validation else data.n
    split = split_rows(len(source), settings.seed, n=n, pool=data.pool, test=data.test, groups=groups)
    if not data.validation:
        return split, split.train[:0]
    rest, count = split.train, int(data.validation if data.validation >= 1 else np.ceil(data.validation * len(source)))
    if count + (data.n or 1) > len(rest):
        raise InputError(f"{len(rest)} rows are too few to train on and validate on {count}. Lower data.validation.")
    inner = split_rows(len(rest), settings.seed, n=data.n, test=count, groups=None if groups is None else groups[rest])
    return split._replace(train=rest[inner.train]), rest[inner.test]


class _Judges:
    """The rows that a certificate does not cover. Equal for equal settings, so that a table is read once."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def __call__(self, count: int, groups: Any) -> np.ndarray:
        from jgprior.runner.recipes.methods import make_plan

        return make_plan(self.settings).judges(count, groups)

    def __hash__(self) -> int:
        return self.settings.seed

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Judges) and self.settings == other.settings


def _target_type(data: Data, likelihood: str) -> dict[str, str]:
    if likelihood == "auto" and not data.levels and not data.roles.keys() - {"weight"}:
        return {}
    has_classes = bool(data.levels) if likelihood == "auto" else likelihoods.family_named(likelihood).has_classes
    return {data.target or "": "category" if has_classes else "number"}


def checksums(settings: Settings) -> dict[str, str]:
    """Of everything that the trial reads, by name."""
    source, data = load_source(settings), settings.data
    prior_files.stored_encoding(settings)  # names a missing or damaged prior file
    options = naming_keys(settings).get("data", {})
    options = {key: value for key, value in options.items() if key not in ("name", *_SPLIT_KEYS)}
    name = f"{data.name} [{digest(options)}]" if options else data.name
    by_name = {name: source.source if isinstance(source, Simulator) else source.ordered_checksum}
    if settings.prior.file:
        by_name[settings.prior.file] = hashlib.sha256(Path(settings.prior.file).read_bytes()).hexdigest()
    return by_name


def notes(settings: Settings) -> tuple[str, ...]:
    return *getattr(load_source(settings), "notes", ()), *prior_files.on_scale(settings)


@functools.lru_cache(maxsize=8)
def _load(described: str, encoding: Encoding | None, likelihood: str, judges: Any, imputes: bool) -> Source:
    source = _source(Data.model_validate_json(described), encoding, likelihood, judges)
    return dataclasses.replace(source, imputes=imputes) if isinstance(source, Dataset) else source


def _source(data: Data, encoding: Encoding | None, likelihood: str, judges: Any) -> Source:
    if data.is_table:
        layout = Layout(**data.read.model_dump())
        stored = {encoding.role: encoding.extra.name} if encoding and encoding.role and encoding.extra else {}
        return read_table(
            [data.name, *data.files],
            data.target or "",
            group=data.group,
            types=_target_type(data, likelihood) | data.types,
            layout=layout,
            encoding=encoding,
            roles=stored | data.roles if stored.keys() >= data.roles.keys() - {"weight"} else data.roles,
            judges=judges,
            by=data.by,
        )
    if data.name not in catalog.SIMULATORS and not catalog.is_import_path(data.name):
        return _as_asked(catalog.call(named.load, data.args, name=data.name), likelihood)
    made = catalog.call(catalog.resolve(data.name, catalog.SIMULATORS), data.args)
    if isinstance(made, Simulator):
        return made
    return _as_asked(made if isinstance(made, Dataset) else _from_arrays(data.name, made, data.read.dates), likelihood)


def _as_asked(data: Dataset, likelihood: str) -> Dataset:
    """With a target of whole numbers as the kind that the likelihood takes."""
    if likelihood == "auto" or not data.is_table:
        return data
    if likelihoods.family_named(likelihood).has_classes:
        return dataclasses.replace(data, target=frames.as_categories(data.target))
    numbers = pd.to_numeric(data.target.astype(object), errors="coerce")
    return data if numbers.isna().any() else dataclasses.replace(data, target=numbers.astype(float))


def _from_arrays(name: str, made: Any, dates: str | None) -> Dataset:
    parts = list(made) if isinstance(made, tuple | list) else [made]
    if len(parts) > 3 or any(np.ndim(part) == 0 or len(part) != len(parts[0]) for part in parts):
        raise InputError(f"{name} must return x, (x, y) or (x, y, groups) with equal lengths, or a Simulator.")
    x, y, groups = (*parts, None, None)[:3]
    groups = None if groups is None else np.asarray(groups)
    if isinstance(x, pd.DataFrame) and y is not None:
        target = pd.Series(np.asarray(y), name="y")
        target = target if target.dtype.kind == "f" else frames.as_categories(target)
        x, formats = (x, {}) if dates == "text" else frames.with_days(x)
        return Dataset(frames.typed(x), target, groups, formats=formats)
    return Dataset(np.asarray(x), None if y is None else np.asarray(y), groups)
