"""On a small table, NumPy's threads only take the cores from JAX's."""

import contextlib
import functools
import threading
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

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
