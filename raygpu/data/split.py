"""Which rows train, which validate, and which worker reads each."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raygpu.data.table import Table

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Rows:
    """Some of the rows in a range of a table."""

    table: Table
    keep: Mask
    start: int = 0

    def __len__(self) -> int:
        return int(np.count_nonzero(self.keep))

    def blocks(self, columns: Sequence[str], rows: int | None = None) -> Iterator[pa.Table]:
        position = 0
        for block in self.table.blocks(columns, self.start, self.start + len(self.keep), rows):
            keep = self.keep[position : position + len(block)]
            position += len(block)
            if keep.any():
                yield block if keep.all() else block.filter(keep)

    def shares(self, count: int) -> list[Self]:
        """Consecutive ranges whose sizes differ by a row at most, whatever the files' sizes."""
        kept = np.flatnonzero(self.keep)
        cuts = [int(kept[len(kept) * share // count]) for share in range(count)] + [len(self.keep)]
        return [replace(self, keep=self.keep[a:b], start=self.start + a) for a, b in pairwise(cuts)]


class Holdout:
    """Picks validation rows at random, block after block, with each class in proportion."""

    def __init__(self, fraction: float, seed: int) -> None:
        self._fraction = fraction
        self._random = np.random.default_rng(seed)
        self._seen: Counter[int] = Counter()

    def pick(self, classes: NDArray[np.int64]) -> Mask:
        """`classes` is -1 for a row that must not be picked."""
        picked = np.zeros(len(classes), dtype=bool)
        for label in np.unique(classes[classes >= 0]).tolist():
            rows = np.flatnonzero(classes == label)
            before = self._quota(label)
            self._seen[label] += len(rows)
            picked[self._random.choice(rows, self._quota(label) - before, replace=False)] = True
        return picked

    def _quota(self, label: int) -> int:
        """Rounded over all blocks so far, and never a class's last row: training must see it."""
        seen = self._seen[label]
        return min(math.floor(seen * self._fraction + 0.5), max(0, seen - 1))
