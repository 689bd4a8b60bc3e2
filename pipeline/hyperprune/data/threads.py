"""Reading on several threads. Files, Pillow, PyAV and torch all let go of the interpreter as they work."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")
_MOST_READERS = 16  # more would mostly wait for the interpreter
_MOST_IN_TASK = 16


def reader_count(workers: int | None) -> int:
    """What `data.workers` comes to in this process."""
    return min(max(torch.get_num_threads(), 2), _MOST_READERS) if workers is None else workers


@contextmanager
def readers(count: int, wait: bool) -> Iterator[ThreadPoolExecutor]:
    """Threads whose torch operations take one core each. Work that has not begun at the end is dropped."""
    torch.get_num_threads()  # fixes the caller's own number, which a reader's would otherwise become
    pool = ThreadPoolExecutor(count, "reader", torch.set_num_threads, (1,))
    try:
        yield pool
    finally:
        pool.shutdown(wait, cancel_futures=True)


def in_order(function: Callable[[int], T], count: int) -> Iterator[T]:
    """`map` over `range(count)` on the job's threads, which stay only a little ahead."""
    threads = torch.get_num_threads()
    size = min(max(count // (4 * threads), 1), _MOST_IN_TASK)
    pending: deque[Future[list[T]]] = deque()
    with readers(threads, wait=True) as pool:
        for start in range(0, count, size):
            pending.append(pool.submit(list, map(function, range(count)[start : start + size])))
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
