"""Parquet files as one table, with one schema for them all."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from raygpu.data.parallel import in_threads
from raygpu.data.part import Part, open_file
from raygpu.data.table import Table, check_columns
from raygpu.errors import DataError
from raygpu.storage.location import Location

_FOOTER_THREADS = 16


class Footer(NamedTuple):
    schema: pa.Schema
    row_groups: list[int]


def open_parquet(name: str, files: Mapping[Location, Mapping[str, object]]) -> Table:
    """Each file comes with the values of its partition columns."""
    parts: list[Part] = []
    schema = None
    for (file, partition), footer in zip(files.items(), read_footers(list(files)), strict=True):
        own = footer.schema
        constants = {key: value for key, value in partition.items() if key not in own.names}
        for key, value in constants.items():
            own = own.append(pa.field(key, pa.scalar(value).type))
        schema = own if schema is None else _merged(schema, own, file, parts[0].file)
        parts.append(Part(file, footer.row_groups, constants))
    return Table(name, schema, parts, list(files))


def read_footers(files: Sequence[Location]) -> list[Footer]:
    """At once, since each one in a bucket is a wait."""
    return in_threads(_read_footer, files, _FOOTER_THREADS)


def _read_footer(location: Location) -> Footer:
    with open_file(location) as file:
        footer, schema = file.metadata, file.schema_arrow
    # pandas stores an unnamed index as a column, which is no part of the data.
    fields = [_plain(f) for f in schema if not re.fullmatch(r"__index_level_\d+__", f.name)]
    check_columns([field.name for field in fields], location)
    row_groups = [footer.row_group(i).num_rows for i in range(footer.num_row_groups)]
    return Footer(pa.schema(fields), row_groups)


def _plain(field: pa.Field) -> pa.Field:
    """One type for text, however the writer laid it out."""
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    is_text = pa.types.is_large_string(kind) or pa.types.is_string_view(kind)
    return field.with_type(pa.string() if is_text else kind).with_nullable(True)


def _merged(schema: pa.Schema, other: pa.Schema, file: Location, first: Location) -> pa.Schema:
    if other == schema:
        return schema
    if odd := sorted(set(schema.names) ^ set(other.names)):
        raise DataError(
            f"{file} and {first} have different columns: only one of them has {odd[0]!r}. "
            "Rewrite one, or move it out of the table."
        )
    try:
        return pa.unify_schemas([schema, other], promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(
            f"{file} disagrees with the files before it: {error}. "
            "Rewrite it with the same types, or move it out of the table."
        ) from None
