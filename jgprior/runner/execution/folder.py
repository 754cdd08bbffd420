"""The run folder. Each trial's own files are the record; everything else is derived from them."""

import contextlib
import importlib.metadata
import json
import math
import os
import platform
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

import jgprior
from jgprior._files import write_arrays, write_whole
from jgprior.errors import InputError
from jgprior.runner.config import building as configs
from jgprior.runner.config import yaml_text
from jgprior.runner.config.building import Config
from jgprior.runner.config.overrides import flattened

FORMAT_VERSION = 1
Record = dict[str, Any]
_NUMERICAL_RUN_KEYS = ("x64", "matmul_precision")


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: NaN and the infinities become the strings "nan", "inf" and "-inf"."""

    def plain(item: Any) -> Any:
        item = item.tolist() if hasattr(item, "tolist") else item
        if isinstance(item, dict):
            return {key: plain(each) for key, each in item.items()}
        if isinstance(item, list | tuple):
            return [plain(each) for each in item]
        return str(item) if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(plain(value), indent=indent, allow_nan=False) + "\n"


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it, or delete it and run again.") from None


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    @property
    def manifest(self) -> dict[str, Any]:
        if not (self.path / "run.json").is_file():
            raise InputError(f"{self.path} is not a run folder: it has no run.json. Give the --out of a run.")
        manifest = _read_json(self.path / "run.json")
        if not isinstance(manifest, dict) or manifest.get("format_version") != FORMAT_VERSION:
            raise InputError(f"{self.path} is in a format that jgprior {jgprior.__version__} does not know. Upgrade.")
        return manifest

    @property
    def config(self) -> Config:
        return configs.build(self.manifest["config"])

    def lock(self, name: str = "folder") -> filelock.BaseFileLock:
        """Held by the operating system, so a killed process leaves no stale lock."""
        (self.path / ".locks").mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(self.path / ".locks" / name)

    @contextlib.contextmanager
    def claimed(self, shard: str) -> Iterator[None]:
        try:
            held = self.lock(shard).acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(f"Another jgprior is running in {self.path}. Wait for it, or use another --out.") from None
        with held:
            yield

    def check(self, config: Config) -> None:
        """Refuse a folder that holds anything but this study, or a smaller grid of it."""
        if not (self.path / "run.json").exists():
            visible = self.path.is_dir() and [path for path in self.path.iterdir() if not path.name.startswith(".")]
            if self.path.is_file() or (visible and not (self.path / "run.json").exists()):
                raise InputError(f"{self.path} already holds other files. Give --out a new or empty folder.")
            return
        stored = self.config
        changes = [
            f"run.{key} was {old!r} and is now {new!r}"
            for key in _NUMERICAL_RUN_KEYS
            if (old := getattr(stored.study.run, key)) != (new := getattr(config.study.run, key))
        ]
        current = {trial.id for trial in config.trials}
        if lost := next((trial for trial in stored.trials if trial.id not in current), None):
            changes += _differences(lost, config)
        if changes:
            raise InputError(
                f"{self.path} holds a different run: {'; '.join(changes[:6])}. Only seeds, grid values and arms "
                "may be added. Use another --out."
            )

    def open(self, config: Config, checksums: Mapping[str, str], device: str) -> None:
        self.check(config)
        with self.lock():
            self.check(config)
            known = self.manifest["data_checksums"] if (self.path / "run.json").exists() else {}
            for name, checksum in checksums.items():
                if known.get(name, checksum) != checksum:
                    raise InputError(f"The data {name} has changed since {self.path} was started. Use another --out.")
            versions = {
                name: importlib.metadata.version(name) for name in ("jax", "numpyro", "optax", "equinox", "numpy")
            }
            manifest = {
                "format_version": FORMAT_VERSION,
                "versions": {"jgprior": jgprior.__version__, "python": platform.python_version(), **versions},
                "device": device,
                "data_checksums": {**known, **checksums},
                "config": config.resolved(),
            }
            write_whole(self.path / "run.json", to_json(manifest, indent=2))
            write_whole(self.path / "config.yaml", yaml_text.dump(config.resolved()))

    def arrays_path(self, trial_id: str) -> Path:
        return self.path / "trials" / f"{trial_id}.npz"

    def prior_path(self, trial_id: str) -> Path:
        return self.path / "trials" / f"{trial_id}.prior.npz"

    def checkpoint_path(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.npz"

    def record(self, trial_id: str) -> Record | None:
        path = self.path / "trials" / f"{trial_id}.json"
        if not path.is_file():
            return None
        record = _read_json(path)
        record["metrics"] = {k: float(v) if v in ("nan", "inf", "-inf") else v for k, v in record["metrics"].items()}
        return record

    def is_done(self, trial_id: str) -> bool:
        return (self.record(trial_id) or {}).get("status") == "done"

    def save(self, record: Record, arrays: Mapping[str, Any]) -> None:
        """The record is written after its arrays, so a trial that is marked done is whole."""
        with self.lock():
            if self.is_done(record["id"]):  # an overlapping shard got there first
                return
            if arrays:
                write_arrays(self.arrays_path(record["id"]), arrays)
            write_whole(self.path / "trials" / f"{record['id']}.json", to_json(record))
            self._append(to_json({key: value for key, value in record.items() if key != "details"}))

    def _append(self, line: str) -> None:
        with (self.path / "metrics.jsonl").open("ab", buffering=0) as log:
            size = log.tell()
            try:
                if log.write(line.encode()) != len(line.encode()):
                    raise OSError("No space left on device")
            except OSError:
                log.truncate(size)
                raise


def _differences(lost: configs.Trial, config: Config) -> list[str]:
    """How a stored trial differs from the most similar one of the new config."""
    describe = lambda trial: {"the arm": trial.arm, **flattened(trial.settings.model_dump(mode="json"))}
    old = describe(lost)
    differing = lambda new: [key for key in {**old, **new} if old.get(key) != new.get(key)]
    new = min(map(describe, config.trials), key=lambda new: len(differing(new)))
    return [f"{key} was {old.get(key)!r} and is now {new.get(key)!r}" for key in differing(new)]
