"""A command's flags and overrides as a config."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jgprior._migrations import folder_rules
from jgprior.runner.config import building as configs
from jgprior.runner.config.references import escaped


@dataclasses.dataclass(frozen=True)
class Request:
    name: str
    tables: list[str]
    options: Mapping[str, Any]
    """The flags, as config keys."""
    overrides: list[str]
    version: int = configs.FORMAT_VERSION
    """Of the run folder."""

    @property
    def has_estimators(self) -> bool:
        return folder_rules(self.version).has_estimators

    @property
    def samples_networks(self) -> bool:
        return folder_rules(self.version).samples_networks

    @property
    def keys(self) -> set[str]:
        return {override.partition("=")[0] for override in self.overrides}

    def config(self, extra: Mapping[str, Any] | None = None) -> configs.Config:
        first, *others = (str(Path(table).absolute()) for table in self.tables)
        given = {key: value for key, value in self.options.items() if value is not None}
        document = {"name": self.name, "data": {"name": first, "files": others, "test": 0}, **given, **(extra or {})}
        if folder_rules(self.version).has_references:  # the name of a file or a column is only text
            document = escaped(document)
        return configs.assemble(document, self.overrides, Path.cwd(), self.version)
