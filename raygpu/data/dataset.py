"""A Table as a Ray Dataset."""

import functools
from typing import Any

import ray
import ray.data
from ray.data.block import BlockMetadata

from raygpu.data.table import CELLS_PER_BLOCK, CELLS_PER_PIECE, Table

_BYTES_PER_CELL = 8  # a guess, which only sizes Ray's blocks


def as_dataset(table: Table, columns: list[str]) -> ray.data.Dataset:
    if not table.rows:
        return ray.data.from_arrow(table.select(columns).empty_table())
    if table.is_copy:
        # The copy is on this node alone, and about to go. Ray spills what memory can't hold.
        stored: list[Any] = [ray.put(block) for block in table.blocks(columns)]
        dataset = ray.data.from_arrow_refs(stored)
    else:
        dataset = ray.data.read_datasource(_TableSource(table, columns))
    dataset.context.execution_options.preserve_order = True
    return dataset


class _TableSource(ray.data.Datasource):
    def __init__(self, table: Table, columns: list[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._table = table
        self._columns = columns

    def get_name(self) -> str:
        return "Table"

    def estimate_inmemory_data_size(self) -> int:
        return self._size(self._table)

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        cells = self._table.rows * len(self._table.schema) // max(1, parallelism)
        return [
            ray.data.ReadTask(
                functools.partial(piece.blocks, self._columns),
                BlockMetadata(
                    num_rows=piece.rows,
                    size_bytes=self._size(piece),
                    input_files=tuple(part.file.uri for part in piece.parts),
                    exec_stats=None,
                ),
                self._table.select(self._columns),
            )
            for piece in self._table.pieces(min(max(cells, CELLS_PER_BLOCK), CELLS_PER_PIECE))
        ]

    def _size(self, table: Table) -> int:
        return table.rows * len(self._columns) * _BYTES_PER_CELL
