"""Parquet files as one table, with one schema for them all."""

import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from raygpu.data.table import Part, Table
from raygpu.errors import DataError

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1" or path.suffix.lower() in (".parquet", ".pq")


def open_parquet(name: str, paths: Sequence[Path], root: Path | None = None) -> Table:
    """`root` is the folder under which names such as year=2024 are partition columns."""
    parts, schema = [], None
    for path, partition in zip(paths, _partitions(paths, root), strict=True):
        own, row_groups = _read_footer(path)
        partition = {key: value for key, value in partition.items() if key not in own.names}
        fields = [pa.field(key, pa.scalar(value).type) for key, value in partition.items()]
        own = pa.schema([*own, *fields])
        schema = own if schema is None else _merged(schema, own, path, paths[0])
        parts.append(Part(str(path), row_groups, partition))
    return Table(name, schema, parts, [str(path) for path in paths])


def _read_footer(path: Path) -> tuple[pa.Schema, list[int]]:
    try:
        with pq.ParquetFile(path) as file:
            footer, schema = file.metadata, file.schema_arrow
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"{path} is not a whole Parquet file: {error}") from None
    for name in {name for name in schema.names if schema.names.count(name) > 1}:
        raise DataError(f"{path} has two columns named {name!r}. Rename one of them.")
    # pandas stores an unnamed index as a column, which is no part of the data.
    fields = [_plain(f) for f in schema if not re.fullmatch(r"__index_level_\d+__", f.name)]
    return pa.schema(fields), [footer.row_group(i).num_rows for i in range(footer.num_row_groups)]


def _plain(field: pa.Field) -> pa.Field:
    """One type for text, however the writer laid it out."""
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    is_text = pa.types.is_large_string(kind) or pa.types.is_string_view(kind)
    return field.with_type(pa.string() if is_text else kind).with_nullable(True)


def _merged(schema: pa.Schema, other: pa.Schema, path: Path, first: Path) -> pa.Schema:
    if odd := sorted(set(schema.names) ^ set(other.names)):
        raise DataError(
            f"{path} and {first} have different columns: only one of them has {odd[0]!r}. "
            "Rewrite one, or move it out of the table."
        )
    try:
        return pa.unify_schemas([schema, other], promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(
            f"{path} disagrees with the files before it: {error}. "
            "Rewrite it with the same types, or move it out of the table."
        ) from None


def _partitions(paths: Sequence[Path], root: Path | None) -> list[dict[str, object]]:
    """Each file's partition values: integers where a key has only those, else text."""
    folders = [path.relative_to(root).parent.parts if root else () for path in paths]
    pairs = [[folder.split("=", 1) for folder in chain if "=" in folder] for chain in folders]
    found = [{unquote(key): unquote(value) for key, value in chain} for chain in pairs]
    text_keys = {
        key
        for partition in found
        for key, value in partition.items()
        if value != _HIVE_NULL and not re.fullmatch(r"0|-?[1-9]\d{0,17}", value)
    }
    return [
        {k: None if v == _HIVE_NULL else v if k in text_keys else int(v) for k, v in each.items()}
        for each in found
    ]
