"""A fitted model on disk: one .npz archive with a JSON header, or a trial of a run folder."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np

from jgprior import _migrations
from jgprior._files import read_arrays, write_arrays
from jgprior.errors import InputError, suggest
from jgprior.store.folder import Folder, Record, to_json

FORMAT, FORMAT_VERSION = "jgprior model", 5


class StoredModel(NamedTuple):
    header: dict[str, Any]
    arrays: dict[str, np.ndarray]


def write_model(path: str | os.PathLike[str], stored: StoredModel) -> None:
    if Path(path).is_dir():
        raise InputError(f"{path} is a folder, but a model is saved as one file. Give a file's name.")
    header = to_json({"format": FORMAT, "format_version": FORMAT_VERSION, **stored.header})
    write_arrays(Path(path), {"header": np.frombuffer(header.encode(), np.uint8), **stored.arrays})


@contextlib.contextmanager
def claimed(path: Path) -> Iterator[None]:
    """A model's file, while it is read and replaced. The lock is a file beside it, and dies with its process."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(path.with_name(f".{path.name}.lock")).acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"Another jgprior is writing {path}. Wait for it, and run this again.") from None
    with held:
        yield


def finished_record(folder: Folder, trial: str | None) -> Record:
    """Of the trial that is named, or else of the only one."""
    done = {record["id"]: record for record in folder.records() if record["status"] == "done"}
    if not done:
        raise InputError(f"{folder.path} has no finished trial. Run the command that made it again, to finish it.")
    if trial is None and len(done) > 1:
        raise InputError(
            f"{folder.path} has {len(done)} finished trials. `jgprior status` lists them; choose one with --trial ID."
        )
    if trial is not None and trial not in done:
        raise InputError(f"There is no finished trial {trial!r}. {suggest(trial, done)}")
    return done[trial or next(iter(done))]


def _from_folder(folder: Folder, trial: str | None) -> StoredModel:
    record = finished_record(folder, trial)
    if not record["details"].get("encoding"):
        raise InputError(f"{folder.path} fitted no model to a table. Read its θ with jgprior.load_run instead.")
    lost = folder.lost_file(record)
    if lost:
        raise InputError(f"{lost} is missing or damaged. Run the command that made {folder.path} again, to refit it.")
    header = _migrations.trial_of_folder(record["details"], folder.manifest) | {"warnings": record["warnings"]}
    return StoredModel(header, read_arrays(folder.arrays_path(record["id"], record.get("revision", 0))))


def read_model(path: str | os.PathLike[str], trial: str | None = None) -> StoredModel | None:
    """None if the file is a prior's."""
    if Path(path).is_dir():
        return _from_folder(Folder(path), trial)
    arrays = read_arrays(Path(path))
    try:
        header: Mapping[str, Any] = json.loads(arrays.pop("header").tobytes())
        kind, version = header["format"], header["format_version"]
    except (KeyError, TypeError, ValueError, RecursionError):
        raise InputError(f"{path} is neither a saved model nor a prior file. Give the --out of a fit.") from None
    if kind == FORMAT and version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {version}, but this release reads up to {FORMAT_VERSION}. Upgrade jgprior."
        )
    return StoredModel(dict(header), arrays) if kind == FORMAT else None
