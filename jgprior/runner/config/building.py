"""From a file and overrides to a checked list of trials."""

import dataclasses
import functools
import hashlib
import itertools
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from jgprior import _catalog as catalog
from jgprior._migrations import FolderRules, folder_rules
from jgprior.errors import InputError, suggest
from jgprior.runner.config import yaml_text
from jgprior.runner.config.overrides import flattened, grid_point, normalised_grids, overridden
from jgprior.runner.config.references import escaped, expanded
from jgprior.runner.config.schema import METHODS, Section, Settings, Study, method_for
from jgprior.store.folder import FORMAT_VERSION

MAX_TRIALS = 100_000
_WHOLE = ("grid", "arms", "prior_files")
"""Mappings whose own keys may hold dots."""
_Section = TypeVar("_Section", bound=pydantic.BaseModel)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def naming_keys(settings: Settings) -> dict[str, Any]:
    """Keys at their defaults are left out, so that adding a key to the schema renames no trial.

    So is data.read.dates, whose default depends on the folder's version. The data's checksum covers it.
    """
    data = settings.data.model_copy(update={"read": settings.data.read.model_copy(update={"dates": None})})
    return settings.model_copy(update={"data": data}).model_dump(mode="json", exclude_defaults=True)


@dataclasses.dataclass(frozen=True)
class Trial:
    arm: str
    point: dict[str, Any]
    """Its values on the grid."""
    settings: Settings

    @functools.cached_property
    def id(self) -> str:
        return digest([self.arm, naming_keys(self.settings)])

    @property
    def label(self) -> str:
        return " ".join([self.arm, *(f"{key}={value}" for key, value in self.point.items())]).strip() or "the trial"


@dataclasses.dataclass(frozen=True)
class Config:
    study: Study
    base: dict[str, Any]
    """The settings that arms and grids override, with their defaults filled in."""
    trials: tuple[Trial, ...]
    has_references: bool = True

    def resolved(self) -> dict[str, Any]:
        """Building it gives the same config again."""
        study = self.study.model_dump(mode="json")
        study = _outside_of_bash(escaped, study) if self.has_references else study
        return {"name": study.pop("name"), "description": study.pop("description"), **self.base, **study}


def _outside_of_bash(change: Callable[[Any], Any], study: dict[str, Any]) -> dict[str, Any]:
    """A study's own keys, changed. `slurm.setup` has variables of its own, and arms and grids belong to the trials."""
    changed = {key: value if key in (*_WHOLE, "slurm") else change(value) for key, value in study.items()}
    if isinstance(study.get("slurm"), dict):
        changed["slurm"] = {key: value if key == "setup" else change(value) for key, value in study["slurm"].items()}
    return changed


def _defaults_of(section: Any) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            defaults[name] = _defaults_of(field.annotation)
        elif not field.is_required() and not isinstance(field.default, Section):
            defaults[name] = field.default
    return defaults


def _known_keys(given: Mapping[str, Any], outer: Mapping[str, Any]) -> dict[str, Any]:
    """What a reference may name: the keys that are given, and the others at their defaults."""
    inference = given.get("inference") or {}
    method = METHODS.get(str(inference.get("name", method_for(inference)))) if isinstance(inference, dict) else None
    defaults = _defaults_of(Settings) | {"inference": _defaults_of(method) if method else {}}
    return flattened(defaults) | flattened(outer) | flattened(given)


def _validated(schema: type[_Section], given: Any, context: str = "") -> _Section:
    try:
        return schema.model_validate(given)
    except pydantic.ValidationError as error:
        lines = []
        for problem in error.errors()[:5]:
            where, message = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
            if problem["type"] not in ("value_error", "missing"):
                message += f", but got {problem['input']!r:.80}."
            lines.append(f"{where}: {message}" if where else message)
        raise InputError(f"Bad config{context}: " + "\n".join(lines)) from None


def _with_files_own(given: dict[str, Any], known: dict[str, tuple[float, float]]) -> dict[str, Any]:
    """With the λ and the tilt weight of the prior file, wherever the config sets none. `known` keeps them."""
    prior = given.get("prior") or {}
    path = prior.get("file")
    if not isinstance(path, str) or given.get("task", "fit") not in ("fit", "bounds"):
        return given
    if path not in known:
        from jgprior.priors import describe

        header = describe(path)
        known[path] = header["lam"], header["tilt_weight"]
    lam, weight = known[path] if prior.get("name", "none") in ("none", "auto") else (1.0, 0.0)
    return {
        "lam": lam,
        **given,
        "prior": prior | {"tilt_weight": weight if prior.get("tilt_weight") is None else prior["tilt_weight"]},
    }


def _with_dates_as_text(settings: Settings) -> Settings:
    read = settings.data.read.model_copy(update={"dates": settings.data.read.dates or "text"})
    return settings.model_copy(update={"data": settings.data.model_copy(update={"read": read})})


def _with_average_fills(settings: Settings) -> Settings:
    earlier = settings.model_copy()
    earlier._imputes = False
    return earlier


def build(document: Mapping[str, Any], version: int = FORMAT_VERSION) -> Config:
    """Check a config whose paths are absolute, and list its trials as a run folder of this version names them."""
    rules = folder_rules(version)
    known = [*Study.model_fields, *Settings.model_fields]
    for key in document:
        if key.split(".")[0] not in known:
            raise InputError(f"Bad config: there is no key {key!r}. {suggest(key, known)}")
    outer = overridden(
        {}, {k: v for k, v in document.items() if k.split(".")[0] in Study.model_fields and k not in _WHOLE}
    )
    base = overridden({}, {key: value for key, value in document.items() if key.split(".")[0] in Settings.model_fields})

    def with_references(value: Any, given: Mapping[str, Any] = base) -> Any:
        return expanded(value, lambda: _known_keys(given, outer)) if rules.has_references else value

    study = _validated(
        Study,
        {
            **_outside_of_bash(with_references, outer),
            "arms": document.get("arms") or {},
            "grid": normalised_grids(document.get("grid")),
            "prior_files": document.get("prior_files") or {},
        },
    )
    arms, grids = study.arms or {"": {}}, study.grid or [{}]
    count = len(arms) * sum(math.prod(map(len, grid.values())) for grid in grids)
    if count > MAX_TRIALS:
        raise InputError(f"The grid has {count:,} trials; the limit is {MAX_TRIALS:,}. Split the study.")
    trials, files = {}, dict(study.prior_files)
    for grid in grids:
        for (arm, changes), values in itertools.product(arms.items(), itertools.product(*grid.values())):
            point = grid_point(dict(zip(grid, values, strict=True)))
            clash = sorted(point.keys() & flattened(changes).keys())
            if clash:
                raise InputError(f"Bad config: {clash[0]} is set by both the grid and the arm {arm!r}. Keep one.")
            given = overridden(base, {**flattened(changes), **point})
            given = with_references(given, given)
            given = _with_files_own(given, files) if rules.has_estimators else given
            settings = _validated(Settings, given, f" in arm {arm!r}" if arm else "")
            settings = settings if rules.has_dates else _with_dates_as_text(settings)
            settings = settings if rules.imputes else _with_average_fills(settings)
            checked = flattened(settings.model_dump(mode="json"))
            # A section given whole is known by its name, unless another on its axis has that name too.
            shown = [key for key in point if key in grid or _needs_detail(grid, key)]
            trial = Trial(arm, {key: checked.get(key, point[key]) for key in shown}, settings)
            trials[trial.id] = trial
    trials = {trial.id: trial for trial in _paying_for_the_grid(list(trials.values()), rules)}
    study = study.model_copy(update={"prior_files": files})
    if study.plot.x and study.plot.x not in (axes := {key for trial in trials.values() for key in trial.point}):
        raise InputError(f"Bad config: plot.x must be a key of the grid. {suggest(study.plot.x, axes)}")
    base = _with_defaults(base, list(trials.values()), rules)
    return Config(study, base, tuple(trials.values()), rules.has_references)


def _paying_for_the_grid(trials: list[Trial], rules: FolderRules) -> Iterator[Trial]:
    """Bounds on the same rows hold together, so that the best of them may be quoted."""

    def rows(settings: Settings) -> Any:
        is_quoted = settings.task in ("bounds", "certify") and not settings.repeats
        data = settings.data
        if not is_quoted or not rules.has_estimators:
            return (settings.task, settings.seed, data.model_dump_json()) if is_quoted else None
        # With rows held out, or drawn afresh, each seed repeats the study. Without, it is another try at the same rows.
        seed = settings.seed if data.test or data.name in catalog.SIMULATORS else None
        return settings.task, seed, data.model_dump_json(include={"name", "files", "args"})

    rivals = Counter(rows(trial.settings) for trial in trials)
    for trial in trials:
        choices = trial.settings.choices
        key = rows(trial.settings)
        paid = max(choices, rivals[key]) if key else choices
        yield dataclasses.replace(trial, settings=trial.settings.model_copy(update={"choices": paid}))


def _needs_detail(grid: Mapping[str, list[Any]], key: str) -> bool:
    axis = f"{key.partition('.')[0]}.name"
    names = [value.get("name") if isinstance(value, dict) else value for value in grid.get(axis, [None, None])]
    return len(set(map(str, names))) < len(names)


def _with_defaults(base: dict[str, Any], trials: list[Trial], rules: FolderRules) -> dict[str, Any]:
    """The base, plus every key that all trials leave at one value."""
    dumps = [flattened(trial.settings.model_dump(mode="json")) for trial in trials]
    shared = {key: value for key, value in dumps[0].items() if all(dump.get(key, ...) == value for dump in dumps)}
    given = flattened(base)
    if given.get("inference.name", "map") != shared.get("inference.name"):  # each method has keys of its own
        shared = {key: value for key, value in shared.items() if not key.startswith("inference.")}
    shared = {
        key: value
        for key, value in shared.items()
        if value != {}
        and (key != "lam" or len({dump["prior.file"] for dump in dumps}) == 1)
        and not any(part in key for part in (".args.", ".optimizer.", ".schedule."))
        and not any(other.startswith(f"{key}.") for other in given)
        and key != "choices"
    }
    return overridden({}, {**(escaped(shared) if rules.has_references else shared), **given})


def _shipped_folder() -> Path:
    package = Path(__file__).parents[2]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_shipped_folder().glob("*.yaml"))}


def find(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    stem = name.removeprefix("configs/").removesuffix(".yaml")
    if stem not in shipped():
        raise InputError(f"{name} is neither a file nor a shipped config. {suggest(stem, shipped())}")
    return shipped()[stem]


def _anchored(value: Any, folder: Path, key: str = "") -> Any:
    """With every file that is named made absolute, so that the stored config runs from anywhere."""
    if isinstance(value, dict):
        return {
            k: item if k == "args" else _anchored(item, folder, k if k != "name" else key) for k, item in value.items()
        }
    if isinstance(value, list):
        return [_anchored(item, folder, key) for item in value]
    role = key.removesuffix(".name").rpartition(".")[2]
    if not isinstance(value, str) or role not in (
        "data",
        "model",
        "prior",
        "metrics",
        "callbacks",
        "file",
        "files",
        "family",
        "loss",
        "curve",
        "optimizer",
        "schedule",
    ):
        return value
    if value.startswith("${") and value.endswith("}"):  # the key that it names is anchored already
        return value
    if catalog.is_import_path(value):
        where, _, function = value.rpartition(":")
        path = folder / Path(where if where.endswith(".py") else f"{where}.py").expanduser()
        return f"{path.resolve()}:{function}" if where.endswith(".py") or path.is_file() else value
    is_file = role in ("file", "files") or (role == "data" and any(mark in value for mark in "./\\"))
    return str((folder / Path(value).expanduser()).resolve()) if is_file else value


def _apply(document: dict[str, Any], override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f"{override!r} is not of the form KEY=VALUE, as in lam=0.5.")
    value = _anchored(yaml_text.parse(text, override), Path.cwd(), key)
    grids, arms = normalised_grids(document.get("grid")), document.get("arms") or {}
    rest = {k: v for k, v in document.items() if k not in _WHOLE}
    if key in ("grid", "arms"):
        return {**document, key: value}
    if key.startswith("grid."):
        for axis, values in flattened({key.removeprefix("grid."): value}).items():
            grids = grids or [{}]
            for grid in [grid for grid in grids if axis in grid] or grids:
                grid[axis] = values
        return {**document, "grid": grids}
    if key.startswith("arms."):
        arm, _, inner = key.removeprefix("arms.").partition(".")
        if inner and arm not in arms:
            raise InputError(f"There is no arm {arm!r}. {suggest(arm, arms)}")
        changes = {**flattened(arms[arm] or {}), **flattened({inner: value})} if inner else value
        return {**document, "arms": {**arms, arm: changes}}
    changes = flattened({key: value})
    for name, each in changes.items():
        # The grid would otherwise overwrite it without a word.
        grids = [{**grid, name: [each]} if name in grid else grid for grid in grids]
        if arms and all(name in flattened(arm or {}) for arm in arms.values()):
            raise InputError(f"Every arm sets {name}, so {override} would change nothing. Use arms.LABEL.{override}.")
    return {
        **overridden(overridden({}, rest), changes),
        "grid": grids,
        "arms": arms,
        "prior_files": document.get("prior_files"),
    }


def assemble(
    document: Mapping[str, Any], overrides: Iterable[str], folder: Path, version: int = FORMAT_VERSION
) -> Config:
    """A config from a mapping whose paths are relative to `folder`, and from `KEY=VALUE` overrides."""
    document, overrides = _anchored(dict(document), folder), list(overrides)
    keys = [override.partition("=")[0] for override in overrides]
    twice = [key for key in keys if keys.count(key) > 1]
    if twice:
        raise InputError(f"The key {twice[0]!r} is given twice on the command line. Keep one.")
    arms = document.get("arms") or {}
    if not isinstance(arms, dict) or not all(isinstance(arm or {}, dict) for arm in arms.values()):
        raise InputError("`arms` must map labels to settings, as in `arms: {ridge: {prior: l2}}`.")
    document["arms"] = {label: arm or {} for label, arm in arms.items()}
    # Names go first, because a new name drops the arguments of the old one.
    return build(
        functools.reduce(
            _apply, sorted(overrides, key=lambda o: "." in o.partition("=")[0].removesuffix(".name")), document
        ),
        version,
    )


def load(name: str, overrides: Iterable[str] = (), version: int = FORMAT_VERSION) -> Config:
    """A config file, or a shipped config by name."""
    path = find(name)
    is_quickstart = path == shipped()["quickstart"]
    document = yaml_text.read(shipped()[folder_rules(version).quickstart] if is_quickstart else path)
    if not isinstance(document, dict):
        raise InputError(
            f"{path} is empty, or is not a mapping of keys to values. Start from `jgprior init quickstart`."
        )
    name = escaped(path.stem) if folder_rules(version).has_references else path.stem
    return assemble({"name": name, **document}, overrides, path.resolve().parent, version)
