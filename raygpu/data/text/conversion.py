"""Text files to typed rows in two passes: one decides the types, and one converts."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from raygpu.data.text.cells import Cell, read_cells
from raygpu.data.text.census import take_census
from raygpu.data.text.columns import Column, Planner
from raygpu.data.text.layout import Layout, detect_layout
from raygpu.data.text.options import TextOptions, spell
from raygpu.errors import DataError, InvalidOption, suggest
from raygpu.storage.location import Location


def column_names(path: Location, options: TextOptions) -> list[str]:
    """The names that `read_files` gives this file's columns. Reads only the file's start."""
    return detect_layout(path, options).names


def read_files(
    paths: Sequence[Location], options: TextOptions, like: pa.Schema | None = None
) -> Iterator[tuple[Location, pa.Table]]:
    """All rows of `paths`, in order and under one schema, in blocks that each name their file.

    A column that is text in `like` stays text, and one without values takes its type from there.
    """
    layouts = [detect_layout(path, options) for path in paths]
    for layout in layouts[1:]:
        _check_same_columns(layout, layouts[0])
    _check_text_columns(options, layouts[0], like)
    planner = Planner([take_census(layout, options) for layout in layouts], options, like)
    columns = [planner.plan(name) for name in layouts[0].names]
    blocks = ((layout.path, b) for layout in layouts for b in _read_typed(layout, columns))
    if (first := next(blocks, None)) is None:
        raise DataError(f"{paths[0]} has a header on line {layouts[0].header_line}, but no rows.")
    yield first
    yield from blocks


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


def _read_typed(layout: Layout, columns: Sequence[Column]) -> Iterator[pa.Table]:
    schema = pa.schema(column.field for column in columns)
    for cells in read_cells(layout):
        arrays = [_read_column(layout, column, cells[column.field.name]) for column in columns]
        yield pa.Table.from_arrays(arrays, schema=schema)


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
