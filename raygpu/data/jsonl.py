"""JSON Lines in two passes: one finds a schema that fits every line, and one reads the rows."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from raygpu.data.table import CELLS_PER_BLOCK
from raygpu.data.text.decoding import read_text
from raygpu.data.text.options import TextOptions
from raygpu.data.text.records import MAX_COLUMNS, MAX_RECORD_CHARACTERS, too_long
from raygpu.errors import DataError
from raygpu.storage.location import Location

MOST_DEPTH = 100

_START_CHARACTERS = 1000
_STRING = re.compile(r'"(?:[^"\\\n]++|\\.)*+"')
_KEY = re.compile(rf"({_STRING.pattern})(?:\s*+(:))?")
_ISO_DATE = r"^\d{4}-\d\d-\d\d"
_TIME_TYPES = (pa.date32(), pa.timestamp("us"), pa.timestamp("us", "UTC"))


class _Block(NamedTuple):
    file: Location
    line: int
    lines: list[str]


def is_json(file: Location, options: TextOptions) -> bool:
    start = ""
    for piece in read_text(file, options.encoding):
        if len(start := (start + piece).lstrip()) > _START_CHARACTERS:
            break
    if re.match(r'\[\s*\{\s*"|\{\s*\n\s*"', start):
        raise DataError(
            f"{file} is one JSON document. Save it as JSON Lines, with one object on each line."
        )
    return re.match(rf"\{{\s*(\}}|{_STRING.pattern}\s*:)", start) is not None


def read_files(
    files: Sequence[Location], options: TextOptions, like: pa.Schema | None
) -> Iterator[tuple[Location, pa.Table]]:
    """A key that a line lacks is a missing value. Text that is all ISO dates becomes dates."""
    schema = pa.schema([])
    times: dict[str, list[pa.DataType]] = {}
    for block in (block for file in files for block in _blocks(file, options, 1)):
        schema, table = _widened(schema, block)
        for column in (field.name for field in schema if field.type == pa.string()):
            times[column] = [t for t in times.get(column, _TIME_TYPES) if _fits(table[column], t)]
    schema = pa.schema(field.with_type(_storable(field.type)) for field in schema)
    kept = [field.name for field in schema if field.type != pa.struct([])]  # always {}
    was_text = [field.name for field in like or () if field.type == pa.string()]
    for column in (*was_text, *(options.text_columns or ())):
        times.pop(column, None)
    typed = pa.schema(f.with_type(times[f.name][0]) if times.get(f.name) else f for f in schema)
    for file in files:
        for block in _blocks(file, options, len(schema)):
            yield file, _parse(block.lines, schema).cast(typed).select(kept)


def _blocks(file: Location, options: TextOptions, columns: int) -> Iterator[_Block]:
    line, rest = 1, ""
    for text in chain(read_text(file, options.encoding), ["\n"]):
        *lines, rest = (rest + text).split("\n")
        if len(rest) > MAX_RECORD_CHARACTERS:
            raise too_long(file, line + len(lines))
        # Arrow makes a cell for every key in every row, however few keys each row has.
        keys = {key for key, colon in set(_KEY.findall("\n".join(lines))) if colon}
        if len(keys) > MAX_COLUMNS:
            raise _too_many_keys(file, line)
        step = max(1, CELLS_PER_BLOCK // max(columns, len(keys)))
        for start in range(0, len(lines), step):
            if any(map(str.strip, chosen := lines[start : start + step])):
                yield _Block(file, line + start, chosen)
        line += len(lines)


def _widened(schema: pa.Schema, block: _Block) -> tuple[pa.Schema, pa.Table]:
    """The schema that also fits this block, and the block under it."""
    for number, line in enumerate(block.lines, block.line):
        _check_line(line, block.file, number)
    try:
        wider = _unified(schema, block.lines)
        if len(wider) > MAX_COLUMNS:
            raise _too_many_keys(block.file, block.line)
        return wider, _parse(block.lines, wider)
    except pa.ArrowException:
        raise _first_misfit(schema, block) from None


def _check_line(line: str, file: Location, number: int) -> None:
    """Arrow would take a bare null for a row, and overflow its stack on deep nesting."""
    if line.lstrip()[:1] not in ("", "{"):
        raise DataError(f"{file}, line {number} is not a JSON object. Each line must be one.")
    if line.count("[") + line.count("{") > MOST_DEPTH:
        depth = 0
        for bracket in re.findall(r"[][{}]", _STRING.sub("", line)):
            if (depth := depth + (1 if bracket in "[{" else -1)) > MOST_DEPTH:
                raise DataError(f"{file}, line {number} is nested over {MOST_DEPTH} levels deep.")


def _unified(schema: pa.Schema, lines: list[str]) -> pa.Schema:
    own = pa.schema(field.with_type(_untimed(field.type)) for field in _parse(lines).schema)
    return pa.unify_schemas([schema, own], promote_options="permissive")


def _untimed(kind: pa.DataType) -> pa.DataType:
    """Arrow guesses dates from one block, and drops their zones."""
    if pa.types.is_struct(kind):
        return pa.struct(field.with_type(_untimed(field.type)) for field in kind)
    if pa.types.is_list(kind):
        return pa.list_(_untimed(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _storable(kind: pa.DataType, *, is_inner: bool = False) -> pa.DataType:
    """Arrow builds a broken list from nothing but nulls, and Parquet has no empty struct."""
    if pa.types.is_list(kind):
        return pa.list_(_storable(kind.value_type, is_inner=True))
    if pa.types.is_struct(kind):
        inner = [field.with_type(_storable(field.type, is_inner=True)) for field in kind]
        return pa.struct(inner or [("empty", pa.string())] * is_inner)
    return pa.string() if is_inner and pa.types.is_null(kind) else kind


def _parse(lines: list[str], schema: pa.Schema | None = None) -> pa.Table:
    data = ("\n".join(lines) + "\n").encode()
    return pyarrow.json.read_json(
        io.BytesIO(data),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
        pyarrow.json.ParseOptions(explicit_schema=schema),
    )


def _fits(values: pa.ChunkedArray, kind: pa.DataType) -> bool:
    if not pc.all(pc.match_substring_regex(values, _ISO_DATE), min_count=0).as_py():
        return False
    try:
        values.cast(kind)
    except pa.ArrowInvalid:
        return False
    return True


def _first_misfit(schema: pa.Schema, block: _Block) -> DataError:
    for number, line in enumerate(block.lines, block.line):
        try:
            if line.strip():
                json.loads(line)
                schema = _unified(schema, [line])
        except json.JSONDecodeError as error:
            return DataError(
                f"{block.file}, line {number} is not a whole JSON object: {error.msg} at "
                f"character {error.colno}. Mend the line, or remove it."
            )
        except (pa.ArrowException, ValueError) as error:
            cause = str(error).removesuffix(" in row 0").rstrip(".")
            return DataError(f"{block.file}, line {number}: {cause}. Give each key one type.")
    return DataError(f"{block.file} can't be read as JSON Lines from line {block.line} on.")


def _too_many_keys(file: Location, line: int) -> DataError:
    return DataError(
        f"{file}, from line {line}, has more than the limit of {MAX_COLUMNS:,} different keys. "
        "Each key becomes a column, so keep ids and other data in the values."
    )
