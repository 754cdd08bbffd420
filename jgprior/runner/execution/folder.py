"""A run folder together with the study that it holds."""

import importlib.metadata
import json
import platform
from collections.abc import Mapping
from typing import Any

import jgprior
from jgprior._files import write_whole
from jgprior.errors import InputError
from jgprior.runner.config import building as configs
from jgprior.runner.config import yaml_text
from jgprior.runner.config.building import Config
from jgprior.runner.config.overrides import flattened
from jgprior.runner.execution import code
from jgprior.store.folder import FORMAT_VERSION, Folder, to_json

_NUMERICAL_RUN_KEYS = ("x64", "matmul_precision")


class RunFolder(Folder):
    def _earlier(self) -> dict[str, Any] | None:
        """The manifest; or, if it is lost, what results.json and config.yaml keep of it."""
        if (self.path / "run.json").exists():
            return self.manifest
        if not self.is_headless:
            return None
        try:
            kept = json.loads((self.path / "results.json").read_bytes())
            kept = {"format_version": kept["format_version"], "data_checksums": kept["data_checksums"]}
        except (OSError, ValueError, KeyError, TypeError):
            kept = {"format_version": FORMAT_VERSION, "data_checksums": {}}
        return kept | {"config": yaml_text.read(self.path / "config.yaml")}

    @property
    def version(self) -> int:
        """A folder keeps its version, and with it the defaults that named its trials."""
        return (self._earlier() or {"format_version": FORMAT_VERSION})["format_version"]

    @property
    def config(self) -> Config:
        return configs.build(self.manifest["config"], self.version)

    def check(self, config: Config) -> None:
        """Refuse a folder that holds anything but this study, or a smaller grid of it."""
        earlier = self._earlier()
        if earlier is None:
            visible = self.path.is_dir() and [path for path in self.path.iterdir() if not path.name.startswith(".")]
            if self.path.is_file() or (visible and self._earlier() is None):
                raise InputError(f"{self.path} already holds other files. Give --out a new or empty folder.")
            return
        stored = configs.build(earlier["config"], self.version)
        changes = [
            f"run.{key} was {old!r} and is now {new!r}"
            for key in _NUMERICAL_RUN_KEYS
            if (old := getattr(stored.study.run, key)) != (new := getattr(config.study.run, key))
        ]
        current = {trial.id for trial in config.trials}
        lost = next((trial for trial in stored.trials if trial.id not in current), None)
        if lost:
            changes += _differences(lost, config)
        if changes:
            raise InputError(
                f"{self.path} holds a different run: {'; '.join(changes[:6])}. Only seeds, grid values and arms "
                "may be added. Use another --out."
            )

    def _changed_code(self, current: Mapping[str, str]) -> list[str]:
        known = (self._earlier() or {}).get("code_checksums", {})
        return [name for name, checksum in current.items() if known.get(name, checksum) != checksum]

    def check_code(self, config: Config, *, is_shard: bool = False) -> None:
        """Code may change freely until it has made something. A shard cannot know that the others have not begun."""
        changed = self._changed_code(code.checksums(config))
        has_work = lambda: (
            any(self.is_done(trial.id) for trial in config.trials) or any(self.path.glob("checkpoints/*.npz"))
        )
        if changed and (is_shard or has_work()):
            raise InputError(
                f"The code in {', '.join(changed[:6])} has changed since {self.path} was started, so its trials would "
                "mix two versions. Use another --out; or, if no result changes, add --accept-code to `jgprior run`."
            )

    def accept_code(self, config: Config) -> None:
        """Take the code as it is now for the code that made the finished trials."""
        if (self.path / "run.json").is_file():
            self.check(config)
            with self.lock():
                current = self.manifest.get("code_checksums", {}) | code.checksums(config)
                write_whole(self.path / "run.json", to_json(self.manifest | {"code_checksums": current}, indent=2))

    def open(self, config: Config, checksums: Mapping[str, str], device: str) -> None:
        self.check(config)
        with self.lock():
            self.check(config)
            known = (self._earlier() or {}).get("data_checksums", {})
            for name, checksum in checksums.items():
                if known.get(name, checksum) != checksum:
                    raise InputError(f"The data {name} has changed since {self.path} was started. Use another --out.")
            versions = {
                name: importlib.metadata.version(name) for name in ("jax", "numpyro", "optax", "equinox", "numpy")
            }
            manifest = {
                "format_version": self.version,
                "versions": {"jgprior": jgprior.__version__, "python": platform.python_version(), **versions},
                "device": device,
                "data_checksums": {**known, **checksums},
                "code_checksums": code.checksums(config),
                "config": config.resolved(),
            }
            write_whole(self.path / "run.json", to_json(manifest, indent=2))
            write_whole(self.path / "config.yaml", yaml_text.dump(config.resolved()))


def _differences(lost: configs.Trial, config: Config) -> list[str]:
    """How a stored trial differs from the most similar one of the new config."""
    describe = lambda trial: {"the arm": trial.arm, **flattened(trial.settings.model_dump(mode="json"))}
    old = describe(lost)
    differing = lambda new: [key for key in {**old, **new} if old.get(key) != new.get(key)]
    new = min(map(describe, config.trials), key=lambda new: len(differing(new)))
    return [f"{key} was {old.get(key)!r} and is now {new.get(key)!r}" for key in differing(new)]
