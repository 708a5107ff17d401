"""Thread parallelism whose results do not depend on the number of threads.

A public function stores its `n_jobs` in a context variable with `set_thread_limit`, so internal functions do not take
that parameter. Work is partitioned by input size only, which fixes the order of floating-point additions.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from numbers import Integral
from typing import Protocol, Self

from threadpoolctl import ThreadpoolController

BLOCK_SIZE = 1 << 16  # Values per block, small enough for temporary arrays to stay in the CPU cache.
_BLOCKS_PER_TASK = 8
_MAX_PARTIAL_SUMS = 32

_n_jobs: ContextVar[int] = ContextVar("n_jobs", default=-1)
_blas_lock = threading.Lock()
_blas_restore_callbacks: list[Callable[[], None]] = []  # One entry per active `set_serial_blas` context.


class _Addable(Protocol):
    def __add__(self, other: Self, /) -> Self: ...


@contextmanager
def set_thread_limit(n_jobs: object) -> Iterator[None]:
    """Use `n_jobs` threads within the context: -1 for all CPUs, -2 for all but one, None for the enclosing limit."""
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise ValueError(f"n_jobs must be a nonzero integer, or None for all cores; got {n_jobs!r}.")
    with _n_jobs.set(_n_jobs.get() if n_jobs is None else int(n_jobs)):
        yield


@cache
def _count_cpus() -> int:
    # joblib respects container CPU quotas. It is imported lazily, because the import would dominate small calls.
    from joblib import cpu_count

    return cpu_count()


def get_thread_count() -> int:
    """Return the number of threads that the current context may use."""
    n_jobs = _n_jobs.get()
    return n_jobs if n_jobs > 0 else max(1, _count_cpus() + 1 + n_jobs)


def map_parallel[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Apply `function` to `items` in a thread pool, and return the results in order. Nested calls run serially."""
    items = list(items)
    if len(items) < 2 or get_thread_count() == 1:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(min(get_thread_count(), len(items)), initializer=_n_jobs.set, initargs=(1,))
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def make_blocks(n_samples: int, block_size: int) -> list[slice]:
    """Partition `range(n_samples)` into consecutive slices of at most `block_size` elements."""
    block_size = max(1, block_size)
    return [slice(start, min(start + block_size, n_samples)) for start in range(0, n_samples, block_size)]


def map_blocks[R](function: Callable[[slice], R], n_samples: int, block_size: int) -> list[R]:
    """Apply `function` to each slice of `make_blocks` in parallel, and return the results in order."""
    if n_samples <= block_size:
        return [function(slice(0, n_samples))]
    blocks = make_blocks(n_samples, block_size)
    tasks = make_blocks(len(blocks), _BLOCKS_PER_TASK)
    task_results = map_parallel(lambda task: [function(block) for block in blocks[task]], tasks)
    return [result for results in task_results for result in results]


def sum_blocks[S: _Addable](function: Callable[[slice], S], n_samples: int, block_size: int) -> S:
    """Return the sum of the results of `map_blocks`, with only one partial sum per task in memory."""
    if n_samples <= block_size:
        return function(slice(0, n_samples))
    blocks = make_blocks(n_samples, block_size)

    def sum_task(task: slice) -> S:
        total = function(blocks[task.start])
        for block in blocks[task][1:]:
            total += function(block)
        return total

    partial_sums = map_parallel(sum_task, make_blocks(len(blocks), max(4, len(blocks) // _MAX_PARTIAL_SUMS)))
    return sum(partial_sums[1:], partial_sums[0])


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def set_serial_blas() -> Iterator[None]:
    """Limit BLAS to one thread within the context, because its threads slow small products and change their rounding.

    The limit is process-wide, so the first of several overlapping contexts sets it and the last one restores it.
    """
    with _blas_lock:
        if _blas_restore_callbacks:
            restore_limits = _blas_restore_callbacks[0]
        else:
            restore_limits = _get_blas_controller().limit(limits=1).restore_original_limits
        _blas_restore_callbacks.append(restore_limits)
    try:
        yield
    finally:
        with _blas_lock:
            _blas_restore_callbacks.pop()
            if not _blas_restore_callbacks:
                restore_limits()
