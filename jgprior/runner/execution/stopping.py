"""Stopping at a safe point when a scheduler or a user asks."""

import signal
import threading
from collections.abc import Sequence
from typing import Any, Self

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name)]


class Interrupted(BaseException):
    """The run stopped on a signal, with its work saved."""

    def __init__(self, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}. Run the same command again to continue.")
        self.number = number


class Stop:
    """While entered, signals are noted instead of obeyed. A second Ctrl-C stops at once."""

    def __init__(self, extra: Sequence[int] = ()) -> None:
        self._signals = [*_SIGNALS, *extra]
        self.requested: int | None = None
        self.seen: set[int] = set()
        self._previous: dict[int, Any] = {}

    def _note(self, number: int, frame: Any) -> None:
        if self.requested == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.requested = number
        self.seen.add(number)

    def check(self) -> None:
        if self.requested:
            raise Interrupted(self.requested)

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in self._signals}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
