"""The run folder. Each trial's own files are the record; everything else is derived from them."""

import contextlib
import csv
import json
import math
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

import jgprior
from jgprior._files import write_arrays, write_whole
from jgprior.errors import InputError

FORMAT_VERSION = 4
_READABLE = (1, 2, 3, 4)
Record = dict[str, Any]
_MANIFEST = {"config": dict, "data_checksums": dict, "versions": dict, "device": str}
_RECORD = {"id": str, "status": str, "metrics": dict, "warnings": list, "details": dict, "error": (str, type(None))}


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


def _read_json(path: Path, fields: Mapping[str, Any], way_out: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it is not a mapping")
        if content.get("format_version", 1) in _READABLE:
            if not isinstance(content.get("revision", 0), int):
                raise ValueError("it has no usable 'revision'")
            for name in (name for name, kind in fields.items() if not isinstance(content.get(name, ...), kind)):
                raise ValueError(f"it has no usable {name!r}")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error}). {way_out}") from None
    return content


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    @property
    def manifest(self) -> dict[str, Any]:
        again = "Delete it, and run the same command again: finished trials are kept."
        if not (self.path / "run.json").is_file():
            advice = "Run the same command again to restore it." if self.is_headless else "Give the --out of a run."
            raise InputError(f"{self.path} is not a run folder: it has no run.json. {advice}")
        manifest = _read_json(self.path / "run.json", _MANIFEST | {"format_version": int}, again)
        if manifest["format_version"] not in _READABLE:
            raise InputError(f"{self.path} is in a format that jgprior {jgprior.__version__} does not know. Upgrade.")
        return manifest

    @property
    def is_headless(self) -> bool:
        """It was a run folder, and has lost its run.json."""
        return (
            not (self.path / "run.json").exists()
            and (self.path / "config.yaml").is_file()
            and (self.path / "trials").is_dir()
        )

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

    def arrays_path(self, trial_id: str, revision: int = 0) -> Path:
        """Each update of a model is a new revision, which its record names."""
        return self.path / "trials" / (f"{trial_id}.{revision:d}.npz" if revision else f"{trial_id}.npz")

    def prior_path(self, trial_id: str) -> Path:
        return self.path / "trials" / f"{trial_id}.prior.npz"

    def checkpoint_path(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.npz"

    def history_path(self, trial_id: str) -> Path:
        return self.path / "history" / f"{trial_id}.csv"

    def history(self, trial_id: str) -> list[dict[str, float]]:
        """A training loop's evaluations so far."""
        path = self.history_path(trial_id)
        try:
            rows = csv.DictReader(path.read_text("utf-8").splitlines() if path.is_file() else [])
            return [{name: float(value) for name, value in row.items()} | {"step": int(row["step"])} for row in rows]
        except (KeyError, TypeError, ValueError):
            raise InputError(f"{path} is damaged. Delete it; the trial's results are kept without it.") from None

    def save_history(self, trial_id: str, rows: Sequence[Mapping[str, float]]) -> None:
        lines = [",".join(rows[0]), *(",".join(map(repr, row.values())) for row in rows)]
        write_whole(self.history_path(trial_id), "\n".join(lines) + "\n")

    def record(self, trial_id: str) -> Record | None:
        path = self.path / "trials" / f"{trial_id}.json"
        if not path.is_file():
            return None
        record = _read_json(path, _RECORD, "Run the same command again, which redoes that trial.")
        record["metrics"] = {k: float(v) if v in ("nan", "inf", "-inf") else v for k, v in record["metrics"].items()}
        return record

    def records(self) -> list[Record]:
        self.manifest  # noqa: B018 - refuses anything but a run folder
        return [record for path in sorted(self.path.glob("trials/*.json")) if (record := self.record(path.stem))]

    def lost_file(self, record: Record) -> Path | None:
        """A file that this finished trial wrote, if it is now missing or cut short."""
        wrote = {
            self.arrays_path(record["id"], record.get("revision", 0)): "model" in record["details"],
            self.prior_path(record["id"]): "tilt_weight" in record["metrics"],
        }
        return next((path for path, is_needed in wrote.items() if is_needed and not zipfile.is_zipfile(path)), None)

    def is_done(self, trial_id: str) -> bool:
        """A trial whose files are damaged is not, so running again repairs it."""
        try:
            record = self.record(trial_id)
        except InputError:
            return False
        return record is not None and record["status"] == "done" and self.lost_file(record) is None

    def save(self, record: Record, arrays: Mapping[str, Any]) -> None:
        """The record is written after its arrays, so a trial that is marked done is whole."""
        with self.lock():
            if self.is_done(record["id"]):  # an overlapping shard got there first
                return
            if arrays:
                write_arrays(self.arrays_path(record["id"]), arrays)
            write_whole(self.path / "trials" / f"{record['id']}.json", to_json(record))
            self._append(to_json({key: value for key, value in record.items() if key != "details"}))

    def revise(self, record: Record, arrays: Mapping[str, Any]) -> None:
        """Replace a finished trial. Its old arrays stay until its record names the new, so a kill leaves either."""
        revision = record.get("revision", 0) + 1
        with self.lock():
            write_arrays(self.arrays_path(record["id"], revision), arrays)
            write_whole(self.path / "trials" / f"{record['id']}.json", to_json(record | {"revision": revision}))
            self.arrays_path(record["id"], revision - 1).unlink(missing_ok=True)

    def _append(self, line: str) -> None:
        with (self.path / "metrics.jsonl").open("ab", buffering=0) as log:
            size = log.tell()
            try:
                if log.write(line.encode()) != len(line.encode()):
                    raise OSError("No space left on device")
            except OSError:
                log.truncate(size)
                raise
