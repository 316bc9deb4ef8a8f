"""General operations with a compiled CPU implementation and a portable one in plain torch.

The portable implementation serves GPUs, float64, second derivatives, small predictions and export.
numba is imported on first use, so a process that predicts only a few rows does not load it.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

CHUNK_ROWS = 2_048  # fits the cache, and amortises the dispatch overhead


def iterate_row_chunks(rows: int, size: int = CHUNK_ROWS) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, rows, size))


def count_usable_cores() -> int:
    """The number of cores that this job may use. A sweep sets OMP_NUM_THREADS for each worker."""
    from joblib import cpu_count

    return int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or 0) or cpu_count()


def map_parallel(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`map` on a thread pool, for independent calls that mostly run without the GIL."""
    work_items = list(items)
    if len(work_items) < 2 or (cores := count_usable_cores()) == 1:
        return list(map(function, work_items))
    with ThreadPoolExecutor(cores) as pool:
        return list(pool.map(function, work_items))
