"""A few rows with the same quantiles as many, from which XGBoost finds its bins quickly.

Sketching quantiles is most of XGBoost's time to bin data on a CPU, and takes far longer than
sorting the same values. So each block's columns are sorted, and XGBoost sketches every n-th value.
Unlike a random sample, that sees every row: it misses no rank by more than n in a block, and it
keeps each column's extremes and every value of a column that has few.
"""

from collections.abc import Sequence

import numpy as np

from raygpu.data.encoding import Floats

_VALUES_PER_BIN = 64
_LONGEST_STRIDE = 64
# A shorter stride would save little, so small tables get exactly the bins of plain XGBoost.
_SHORTEST_STRIDE = 4


def stride_for(rows: int, max_bin: int) -> int | None:
    """None where XGBoost should sketch all of the rows."""
    stride = min(rows // (_VALUES_PER_BIN * max_bin), _LONGEST_STRIDE)
    return stride if stride >= _SHORTEST_STRIDE else None


def summarise(block: Floats, stride: int, max_bin: int, is_category: Sequence[bool]) -> Floats:
    """Columns are summarised apart, so a row of the result is no row of the block."""
    columns = [
        _column_summary(values, stride, len(block) if whole else max_bin)
        for values, whole in zip(block.T, is_category, strict=True)
    ]
    summary = np.full((max(1, *map(len, columns)), len(columns)), np.nan, np.float32, order="F")
    for position, values in enumerate(columns):
        summary[: len(values), position] = values
    return summary


def _column_summary(values: Floats, stride: int, keep_all_up_to: int) -> Floats:
    ordered = np.sort(values)
    ordered = ordered[: np.searchsorted(ordered, np.nan)]  # NaN sorts last
    if not len(ordered):
        return ordered
    distinct = ordered[np.concatenate([[True], ordered[1:] != ordered[:-1]])]
    certain = distinct if len(distinct) <= keep_all_up_to else distinct[[0, -1]]
    regular = ordered[stride // 2 :: stride]
    return np.concatenate([regular, np.setdiff1d(certain, regular, assume_unique=True)])
