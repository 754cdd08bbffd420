"""What `data:` names: a data set or a simulator."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jgprior import _catalog as catalog
from jgprior.data import named
from jgprior.data.cells import Layout
from jgprior.data.dataset import Dataset
from jgprior.data.encoding import Encoding
from jgprior.data.tables import read_table
from jgprior.errors import InputError
from jgprior.models import Simulator
from jgprior.runner.config.building import digest
from jgprior.runner.config.schema import Data, Settings
from jgprior.runner.recipes import prior_files

Source = Dataset | Simulator
_SPLIT_KEYS = {"n", "test", "pool", "train_on_pool"}


def load_source(settings: Settings) -> Source:
    encoding = prior_files.stored_encoding(settings) if settings.data.is_table else None
    return _load(settings.data.model_dump_json(exclude=_SPLIT_KEYS), encoding)


def checksums(settings: Settings) -> dict[str, str]:
    """Of everything that the trial reads, by name."""
    source, data = load_source(settings), settings.data
    prior_files.stored_encoding(settings)  # names a missing or damaged prior file
    options = data.model_dump(mode="json", exclude={"name", *_SPLIT_KEYS}, exclude_defaults=True)
    name = f"{data.name} [{digest(options)}]" if options else data.name
    found = {name: source.source if isinstance(source, Simulator) else source.ordered_checksum}
    if settings.prior.file:
        found[settings.prior.file] = hashlib.sha256(Path(settings.prior.file).read_bytes()).hexdigest()
    return found


def notes(settings: Settings) -> tuple[str, ...]:
    return getattr(load_source(settings), "notes", ())


@functools.lru_cache(maxsize=8)
def _load(described: str, encoding: Encoding | None) -> Source:
    data = Data.model_validate_json(described)
    if data.is_table:
        layout = Layout(**data.read.model_dump())
        return read_table(
            [data.name, *data.files],
            data.target or "",
            group=data.group,
            types=data.types,
            layout=layout,
            encoding=encoding,
        )
    if data.name not in catalog.SIMULATORS and not catalog.is_import_path(data.name):
        return catalog.call(named.load, data.args, name=data.name)
    made = catalog.call(catalog.resolve(data.name, catalog.SIMULATORS), data.args)
    return made if isinstance(made, Dataset | Simulator) else _from_arrays(data.name, made)


def _from_arrays(name: str, made: Any) -> Dataset:
    parts = list(made) if isinstance(made, tuple | list) else [made]
    if len(parts) > 3 or any(np.ndim(part) == 0 or len(part) != len(parts[0]) for part in parts):
        raise InputError(f"{name} must return x, (x, y) or (x, y, groups) with equal lengths, or a Simulator.")
    x, y, groups = (*parts, None, None)[:3]
    groups = None if groups is None else np.asarray(groups)
    if isinstance(x, pd.DataFrame) and y is not None:
        target = pd.Series(np.asarray(y), name="y")
        return Dataset(named.typed(x), target if target.dtype.kind == "f" else named.as_categories(target), groups)
    return Dataset(np.asarray(x), None if y is None else np.asarray(y), groups)
