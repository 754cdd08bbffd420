"""Modules that a release had under another path still import from there."""

import importlib
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "runner.schema": "runner.config.schema",
    "runner.overrides": "runner.config.overrides",
    "runner.yaml_text": "runner.config.yaml_text",
    "runner.planning": "runner.execution.planning",
    "runner.lanes": "runner.execution.lanes",
    "runner.job": "runner.execution.job",
    "runner.stopping": "runner.execution.stopping",
    "runner.devices": "runner.execution.devices",
    "runner.cluster": "runner.execution.cluster",
    "runner.folder": "runner.execution.folder",
    "runner.problem": "runner.recipes.problem",
    "runner.bases": "runner.recipes.bases",
    "runner.sources": "runner.recipes.sources",
    "runner.keys": "runner.recipes.keys",
    "runner.methods": "runner.recipes.methods",
    "runner.prior_recipes": "runner.recipes.priors",
    "runner.simulator_recipes": "runner.recipes.simulators",
    "runner.prior_files": "runner.recipes.prior_files",
    "runner.scoring": "runner.tasks.scoring",
    "runner.results": "runner.report.results",
    "runner.escaping": "runner.report.escaping",
    "runner.console": "runner.report.console",
    "runner.catalog": "_catalog",
    "runner.commands": "cli.studies",
    "runner.predicting": "cli.models",
    "runner.shorthands": "cli.tables",
    "estimators.frames": "estimators.inputs.frames",
    "estimators.setting": "estimators.inputs.setting",
    "estimators.fitted": "estimators.results.fitted",
    "estimators.carried": "estimators.results.carried",
    "estimators.terms": "estimators.results.terms",
    "estimators.fitting": "estimators.fits.fitting",
    "estimators.general": "estimators.fits.general",
    "estimators.defaults": "estimators.fits.defaults",
    "estimators.assessment": "estimators.fits.assessment",
    "estimators.advice": "estimators.fits.advice",
    "estimators.conflict": "estimators.fits.conflict",
    "estimators.certifying": "estimators.fits.certifying",
    "estimators.sites": "estimators.earlier.sites",
    "estimators.worth": "estimators.results.worth",
    "estimators.portrait": "estimators.earlier.portrait",
    "estimators.members": "inference.updating",
    "learning.certificate": "certificates.certificate",
    "learning.certification": "certificates.certification",
    "learning.certifier": "certificates.certifier",
    "learning.randomised": "certificates.randomised",
    "learning.risks": "certificates.risks",
}


class Redirect:
    """An import finder and loader for the old paths alone."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader) if name.startswith("jgprior.") and name[len("jgprior.") :] in MOVED else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        successor = f"jgprior.{MOVED[module.__name__.removeprefix('jgprior.')]}"
        warnings.warn(f"{module.__name__} is now {successor}.", DeprecationWarning, stacklevel=2)
        sys.modules[module.__name__] = importlib.import_module(successor)
