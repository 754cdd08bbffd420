"""On a small table, NumPy's threads only take the cores from JAX's."""

import functools
import threading
from typing import Any

from threadpoolctl import ThreadpoolController

_thread_pools = functools.cache(ThreadpoolController)


class _OneThread:
    """The limit is the whole process's, so the first fit to enter sets it and the last to leave lifts it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._num_inside = 0
        self._limit: Any = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._num_inside:
                self._limit = _thread_pools().limit(limits=1, user_api="blas")
            self._num_inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._num_inside -= 1
            if not self._num_inside:
                self._limit.restore_original_limits()


one_thread = _OneThread()
