"""On a small table, NumPy's threads only take the cores from JAX's."""

import contextlib
import functools
import threading
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

_SMALL_TABLE = 10**6
_thread_pools = functools.cache(ThreadpoolController)
_owner = threading.Lock()


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """The limit is the whole process's, and only the thread that set it may lift it, so one fit at a time owns it."""
    with contextlib.ExitStack() as stack:
        if _owner.acquire(blocking=False):
            stack.callback(_owner.release)
            stack.enter_context(_thread_pools().limit(limits=1, user_api="blas"))
        yield


def for_table(num_cells: int) -> contextlib.AbstractContextManager[None]:
    return one_thread() if num_cells < _SMALL_TABLE else contextlib.nullcontext()
