"""What a trial does. Each module has `check(settings)`, and `run(settings, job) -> Outcome`."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any


@dataclasses.dataclass
class Outcome:
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Scalars: one column each in the results."""
    warnings: list[str] = dataclasses.field(default_factory=list)
    details: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What the report and `predict` need beyond those."""
    arrays: dict[str, Any] = dataclasses.field(default_factory=dict)
    save_prior: Callable[[Path], None] | None = None
    error: str | None = None
    """Set if the trial failed."""
