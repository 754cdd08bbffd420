"""What jgprior raises and warns."""

import difflib
from collections.abc import Iterable

__all__ = ["FitError", "FitNote", "FitWarning", "InputError"]


class InputError(ValueError):
    """An argument, config or file is wrong. The message names the cause and the fix."""


class FitError(RuntimeError):
    """The computation has no meaningful answer, such as the Laplace fit at a saddle point."""


class FitWarning(UserWarning):
    """A result came back, but should not be trusted as it stands."""


class FitNote(UserWarning):
    """The result stands, but a column was left out, or another option may suit the data better."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the valid name nearest to a wrong one."""
    names = sorted(valid)
    nearest = difflib.get_close_matches(name, names, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(names[:30])}." if names else "None is allowed here."
