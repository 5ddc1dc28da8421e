"""A table as Parquet files with one schema. Any process can stream any range of its rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raygpu.errors import DataError, suggest

CATEGORY_MARK = b"raygpu.category"  # in the metadata of a field whose numbers are categories

_CELLS_PER_BLOCK = 2**22
_MOST_CELLS_TO_SCAN = 2**24
_READ_BUFFER_BYTES = 2**18


@dataclass(frozen=True)
class Part:
    path: str
    row_groups: Sequence[int]  # the rows in each
    partition: Mapping[str, object] = field(default_factory=dict)  # columns from the path


@dataclass(frozen=True)
class Table:
    name: str
    schema: pa.Schema
    parts: Sequence[Part]
    originals: Sequence[str]  # the files whose bytes say whether the data has changed

    @property
    def rows(self) -> int:
        return sum(sum(part.row_groups) for part in self.parts)

    def blocks(
        self,
        columns: Sequence[str],
        start: int = 0,
        stop: int | None = None,
        rows: int | None = None,
    ) -> Iterator[pa.Table]:
        """A range in blocks of `rows`, which are the same however the files are cut."""
        rows = rows or max(256, _CELLS_PER_BLOCK // len(columns))
        pending: list[pa.Table] = []
        held = 0
        for piece in self._pieces(columns, start, self.rows if stop is None else stop, rows):
            pending.append(piece)
            held += len(piece)
            if held >= rows:
                joined = pa.concat_tables(pending)
                yield joined.slice(0, rows)
                pending, held = [joined.slice(rows)], held - rows
        if held:
            yield pa.concat_tables(pending)

    def sample(self, columns: Sequence[str], rows: int) -> pa.Table:
        """About `rows` rows in order: random ones, or of a large table, some row groups' first."""
        if self.rows * len(columns) <= _MOST_CELLS_TO_SCAN:
            random, share = np.random.default_rng(0), rows / self.rows
            return pa.concat_tables(
                block.filter(random.random(len(block)) < share) for block in self.blocks(columns)
            )
        groups = list(self._row_groups())
        chosen = groups[:: -(-len(groups) // 8)]
        each = -(-rows // len(chosen))
        starts = (self.blocks(columns, g[2], min(g[2] + each, g[3]), each) for g in chosen)
        return pa.concat_tables(block for blocks in starts for block in blocks)

    def _row_groups(self) -> Iterator[tuple[Part, int, int, int]]:
        """Each one's file, its number there, and the range of the table's rows that it holds."""
        first = 0
        for part in self.parts:
            for number, rows in enumerate(part.row_groups):
                if rows:
                    yield part, number, first, first + rows
                first += rows

    def _pieces(
        self, columns: Sequence[str], start: int, stop: int, rows: int
    ) -> Iterator[pa.Table]:
        schema = pa.schema([self.schema.field(name) for name in columns])
        for part, number, position, end in self._row_groups():
            if end <= start or position >= stop:
                continue
            for batch in _read_row_group(part, number, schema, rows):
                skip = max(0, start - position)
                if skip < len(batch):
                    yield batch.slice(skip, stop - position - skip)
                position += len(batch)
                if position >= stop:
                    return


def find_column(name: str, columns: Sequence[str], role: str, table: str) -> str:
    """The column with this name, or the only one that differs from it in case or outer spaces."""
    alike = [column for column in columns if column.strip().casefold() == name.strip().casefold()]
    if name in columns or len(alike) == 1:
        return name if name in columns else alike[0]
    shown = ", ".join(map(repr, columns[:30])) + (", ..." if len(columns) > 30 else "")
    raise DataError(
        f"{table} has no column {name!r}, given as {role}.{suggest(name, columns)} "
        f"Its columns are: {shown}."
    )


def _read_row_group(part: Part, number: int, schema: pa.Schema, rows: int) -> Iterator[pa.Table]:
    stored = [name for name in schema.names if name not in part.partition]
    try:
        # Buffered and not prefetched, so that a huge row group is never in memory at once.
        with pq.ParquetFile(part.path, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False) as file:
            for batch in file.iter_batches(rows, [number], stored, use_threads=False):
                columns = [_column(batch, wanted, part) for wanted in schema]
                yield pa.Table.from_arrays(columns, schema=schema)
    except (OSError, pa.ArrowException) as error:
        raise DataError(
            f"Can't read {part.path}: {error}. Check that it is whole, and that every node sees it."
        ) from None


def _column(batch: pa.RecordBatch, wanted: pa.Field, part: Part) -> pa.Array:
    if wanted.name in part.partition:
        return pa.repeat(pa.scalar(part.partition[wanted.name], wanted.type), len(batch))
    # Unsafe only in that a large integer may round when another file makes its column a float.
    return batch.column(wanted.name).cast(wanted.type, safe=False)
