"""Writing CSV and TSV, plain or compressed."""

import functools
from collections import Counter
from pathlib import PurePath

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from raygpu.console import Messenger, counted
from raygpu.data.writing.rows import Rows
from raygpu.errors import DataError
from raygpu.storage.location import Location

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_TICKS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
# A sign before only digits and their punctuation, as in -5 or +1 555 0100, runs nothing.
_FORMULA = r"^[\t\r ]*([=@]|[+-][\d\s.,+()-]*[^\d\s.,+()-])"


def check_columns(schema: pa.Schema) -> None:
    for field in schema:
        if pa.types.is_nested(field.type) or pa.types.is_binary(field.type):
            raise DataError(
                f"Column {field.name!r} holds {field.type}, which CSV can't. Write Parquet."
            )


def write_csv(rows: Rows, target: Location, escape_formulas: bool) -> None:
    check_columns(rows.schema)
    suffixes = PurePath(target.name.lower()).suffixes or [""]
    compression, separator = _COMPRESSIONS.get(suffixes[-1]), "\t" if ".tsv" in suffixes else ","
    escaped: Counter[str] = Counter()
    blank = 0

    def as_text(values: pa.Array, name: str) -> pa.Array:
        if pa.types.is_duration(values.type):  # Arrow would write its ticks, and not their unit
            ticks = values.cast(pa.int64()).cast(pa.float64(), safe=False)
            return pc.divide(ticks, _TICKS_PER_SECOND[values.type.unit])
        if not (escape_formulas and values.type == pa.string()):
            return values
        is_formula = pc.match_substring_regex(values, _FORMULA)
        escaped[name] += pc.sum(is_formula, min_count=0).as_py()
        return pc.if_else(is_formula, pc.binary_join_element_wise("'", values, ""), values)

    header = as_text(pa.array(rows.schema.names), "the header").to_pylist()
    with target.writing() as file:
        for number, block in enumerate(
            rows.blocks() if rows.count else [rows.schema.empty_table()]
        ):
            columns = [as_text(block[name], repr(name)) for name in block.column_names]
            sink = pa.BufferOutputStream()
            blank += _blank_rows(block)
            options = pyarrow.csv.WriteOptions(include_header=not number, delimiter=separator)
            pyarrow.csv.write_csv(pa.table(columns, names=header), sink, options)
            # Each of the three formats allows one compressed stream after another.
            file.write(
                _compressed(sink.getvalue(), compression) if compression else sink.getvalue()
            )
    if blank:
        Messenger().say(
            f"Warning: {target} has {counted(blank, 'row')} with no value at all, which will be "
            "skipped when it is read. Parquet keeps such rows."
        )
    if escaped.total():
        Messenger().say(
            f"Warning: in {target}, ' was put before {counted(escaped.total(), 'value')} of "
            f"{', '.join(+escaped)} that a spreadsheet would run as a formula. "
            "escape_formulas=False writes them as they are."
        )


def _blank_rows(block: pa.Table) -> int:
    if not all(column.null_count for column in block.columns):
        return 0
    return int(pc.sum(functools.reduce(pc.and_, map(pc.is_null, block.columns))).as_py())


def _compressed(data: pa.Buffer, compression: str) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.CompressedOutputStream(sink, compression) as stream:
        stream.write(data)
    return sink.getvalue()
