"""A few rows with the same quantiles as many, from which XGBoost finds its bins quickly.

Sketching quantiles is most of XGBoost's time to bin data on a CPU, and takes far longer than
sorting the same values. So each block's columns are sorted, and XGBoost sketches evenly spaced
values from them. Unlike a random sample, that sees every row, and it keeps each column's extremes
and every value of a column that has few.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from raygpu.data.encoding import Floats

_VALUES_PER_BIN = 64
_KEPT_PER_BIN_AND_BLOCK = 2

Counts = NDArray[np.int64]


def is_worthwhile(rows: int, max_bin: int) -> bool:
    """A small table would gain little, so it gets exactly the bins of plain XGBoost."""
    return rows >= 4 * _VALUES_PER_BIN * max_bin


def summarise(
    blocks: Iterable[Floats],
    max_bin: int,
    is_category: Sequence[bool],
    over_all_workers: Callable[[Counts], Counts],
) -> Floats:
    """Columns are summarised apart, so a row of the result is no row of the input."""
    columns = [_Column(max_bin, keep_all) for keep_all in is_category]
    for block in blocks:
        for column, values in zip(columns, block.T, strict=True):
            column.add(values)
    # One stride for a column on all workers, so that each of its values stands for as many rows.
    totals = over_all_workers(np.array([column.count for column in columns], np.int64))
    strides = np.maximum(1, totals / (_VALUES_PER_BIN * max_bin))
    picked = [column.every(stride) for column, stride in zip(columns, strides, strict=True)]
    summary = np.full((max(1, *map(len, picked)), len(columns)), np.nan, np.float32, order="F")
    for position, values in enumerate(picked):
        summary[: len(values), position] = values
    return summary


class _Column:
    def __init__(self, max_bin: int, keep_all: bool) -> None:
        self._most_kept = _KEPT_PER_BIN_AND_BLOCK * max_bin
        self._most_certain = np.inf if keep_all else max_bin
        self._kept: list[Floats] = []
        self._rows_each: list[float] = []
        self._certain = np.empty(0, np.float32)
        self.count = 0

    def add(self, values: Floats) -> None:
        ordered = np.sort(values)
        ordered = ordered[: np.searchsorted(ordered, np.float32("nan"))]  # NaN sorts last
        if not len(ordered):
            return
        rows_each = max(1, len(ordered) / self._most_kept)
        # From another offset in each block, or all would keep the same few quantiles.
        offset = rows_each * ((0.5 + len(self._kept) * 0.618) % 1)
        self._kept.append(ordered[np.arange(offset, len(ordered) - 1e-6, rows_each).astype(int)])
        self._rows_each.append(rows_each)
        self.count += len(ordered)
        self._note_certain(ordered[np.concatenate([[True], ordered[1:] != ordered[:-1]])])

    def every(self, stride: float) -> Floats:
        if not self.count:
            return self._certain
        values = np.concatenate(self._kept)
        order = np.argsort(values)
        ranks = np.cumsum(np.repeat(self._rows_each, list(map(len, self._kept)))[order])
        regular = values[order][np.searchsorted(ranks, np.arange(stride / 2, ranks[-1], stride))]
        return np.concatenate([regular, np.setdiff1d(self._certain, regular)])

    def _note_certain(self, distinct: Floats) -> None:
        """All distinct values while they are few, and after that the two extremes."""
        if len(distinct) > self._most_certain:
            distinct, self._most_certain = distinct[[0, -1]], 0
        self._certain = np.union1d(self._certain, distinct)
        if len(self._certain) > self._most_certain:
            self._certain, self._most_certain = self._certain[[0, -1]], 0
