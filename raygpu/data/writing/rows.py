"""What the writers take, and what they give back."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa

Format = Literal["parquet", "delta", "csv"]
Piece = Callable[[], Iterable[pa.Table]]


@dataclass(frozen=True)
class Rows:
    schema: pa.Schema
    count: int
    pieces: Sequence[Piece]  # in order; each can be made apart, and becomes one file

    def blocks(self) -> Iterator[pa.Table]:
        return (block for piece in self.pieces for block in piece())


@dataclass(frozen=True)
class Written:
    path: str  # where it really is
    format: Format
    rows: int
    columns: int
