"""Text files to Parquet in two passes: one decides the types, and one writes the rows."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from raygpu.data.text.cells import Cell, read_cells
from raygpu.data.text.census import take_census
from raygpu.data.text.columns import Column, Planner
from raygpu.data.text.layout import Layout, detect_layout
from raygpu.data.text.options import TextOptions, spell
from raygpu.errors import DataError, InvalidOption, suggest

ROW_GROUP_BYTES = 32 << 20


def column_names(path: Path, options: TextOptions) -> list[str]:
    """The names that `convert` gives this file's columns. Reads only the file's start."""
    return detect_layout(path, options).names


def convert(
    paths: Sequence[Path], destination: Path, options: TextOptions, like: pa.Schema | None = None
) -> None:
    """Write all rows of `paths`, in order and under one schema, to a Parquet file.

    A column that is text in `like` stays text, and one without values takes its type from there.
    """
    if not paths:
        raise DataError("There are no text files to read.")
    layouts = [detect_layout(path, options) for path in paths]
    for layout in layouts[1:]:
        _check_same_columns(layout, layouts[0])
    _check_text_columns(options, layouts[0], like)
    planner = Planner([take_census(layout, options) for layout in layouts], options, like)
    columns = [planner.plan(name) for name in layouts[0].names]
    batches = (batch for layout in layouts for batch in _read_typed(layout, columns))
    if (first := next(batches, None)) is None:
        raise DataError(f"{paths[0]} has a header on line {layouts[0].header_line}, but no rows.")
    _write(chain([first], batches), first.schema, destination)


def _check_same_columns(layout: Layout, first: Layout) -> None:
    for one, other in ((first, layout), (layout, first)):
        known = set(other.names)
        if name := next((name for name in one.names if name not in known), None):
            raise DataError(
                f"{other.path}, line {other.header_line} has no column {name!r}, which {one.path} "
                f"has.{suggest(name, known - set(one.names))} All files need the same columns."
            )


def _check_text_columns(options: TextOptions, layout: Layout, like: pa.Schema | None) -> None:
    known = {*layout.names, *(like.names if like else ())}
    for name in options.text_columns or ():
        if name not in known:
            raise InvalidOption(
                f"text_columns names {name!r}, but {layout.path} has no such column."
                + suggest(name, known)
            )


def _read_typed(layout: Layout, columns: Sequence[Column]) -> Iterator[pa.RecordBatch]:
    schema = pa.schema(column.field for column in columns)
    for cells in read_cells(layout):
        arrays = [_read_column(layout, column, cells[column.field.name]) for column in columns]
        yield pa.record_batch(arrays, schema=schema)


def _read_column(layout: Layout, column: Column, cells: pa.Array) -> pa.Array:
    try:
        return column.read(cells)
    except pa.ArrowInvalid:  # the census checks a date's form, but not the calendar
        cell = Cell(layout, column.field.name, _first_unreadable(column, cells))
        raise DataError(
            f"{cell}, a date or time that doesn't exist. Mend the value, or count it as missing "
            f"with {spell('missing', cell.value)}."
        ) from None


def _first_unreadable(column: Column, cells: pa.Array) -> str:
    while len(cells) > 1:
        front, cells = cells[: len(cells) // 2], cells[len(cells) // 2 :]
        try:
            column.read(front)
        except pa.ArrowInvalid:
            cells = front
    return str(cells[0].as_py())


def _write(batches: Iterable[pa.RecordBatch], schema: pa.Schema, destination: Path) -> None:
    try:
        with pq.ParquetWriter(destination, schema) as writer:
            for group in _row_groups(batches):
                writer.write_table(group, row_group_size=len(group))
    except BaseException:
        destination.unlink(missing_ok=True)  # closed on the way out, it would pass for complete
        raise


def _row_groups(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        size += batch.nbytes
        if size >= ROW_GROUP_BYTES:
            yield pa.Table.from_batches(held)
            held, size = [], 0
    if held:
        yield pa.Table.from_batches(held)
