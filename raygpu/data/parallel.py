"""Threads are enough to use every core here, since Arrow and NumPy release the GIL."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from raygpu.hardware import host

Item = TypeVar("Item")
Value = TypeVar("Value")

# Each holds a few blocks, so this bounds the memory.
_MOST_THREADS = 16


def in_threads(
    work: Callable[[Item], Value], items: Sequence[Item], threads: int | None = None
) -> list[Value]:
    """The results in order. After an error no more items start, and none is left running."""
    if len(items) < 2:
        return [work(item) for item in items]
    with ThreadPoolExecutor(threads or min(host.usable_cores(), _MOST_THREADS)) as pool:
        return list(pool.map(work, items))
