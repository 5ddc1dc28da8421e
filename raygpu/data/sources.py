"""The one way from what a user calls their data to a Table."""

import glob
import os
import sys
import tempfile
import zlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from raygpu.data import text
from raygpu.data.encoding import from_pandas
from raygpu.data.parquet import is_parquet, open_parquet
from raygpu.data.table import CATEGORY_MARK, Table
from raygpu.errors import DataError, suggest

# A path, a folder or a glob; a pandas DataFrame; an Arrow table; a Ray Dataset.
Source: TypeAlias = Any

_ROWS_PER_GROUP = 2**16


def open_table(
    source: Source,
    scratch: Path,
    options: text.TextOptions | None = None,
    like: pa.Schema | None = None,
) -> Table:
    """Parquet is read in place. Anything else is first streamed to Parquet under `scratch`."""
    if not isinstance(source, str | os.PathLike):
        return _spooled(source, _new_file(scratch))
    name = os.fspath(source)
    paths, root = _find_files(name)
    if _are_parquet(paths):
        return open_parquet(name, paths, root)
    converted = _new_file(scratch)
    text.convert(paths, converted, options or text.TextOptions(), like)
    return replace(open_parquet(name, [converted]), originals=[str(path) for path in paths])


def column_names(path: str, options: text.TextOptions) -> list[str]:
    """Quick: for catching a mistake before a cluster starts."""
    paths, root = _find_files(path)
    if _are_parquet(paths):
        return list(open_parquet(path, paths[:1], root).schema.names)
    return text.column_names(paths[0], options)


def digest(table: Table) -> str:
    """Changes when the data does, and not when it is only moved."""
    checksum = zlib.crc32(repr([part.partition for part in table.parts]).encode())
    for path in table.originals:
        with Path(path).open("rb") as file:
            while piece := file.read(2**22):
                checksum = zlib.crc32(piece, checksum)
    return f"{checksum:08x}"


def _find_files(name: str) -> tuple[list[Path], Path | None]:
    """The files in a repeatable order, and their folder if a folder was named."""
    path = Path(name).expanduser().absolute()
    if path.is_file():
        return [path], None
    if (path / "_delta_log").is_dir():
        raise DataError(
            f"{name} is a Delta table, which raygpu doesn't read: its files also hold deleted "
            "rows. Export it to Parquet."
        )
    if path.is_dir():
        found = [file for file in path.rglob("*") if not _is_hidden(file.relative_to(path))]
    else:
        found = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    if paths := sorted(file for file in found if file.is_file()):
        return paths, path if path.is_dir() else None
    if path.is_dir():
        raise DataError(f"The folder {name} holds no data files.")
    neighbours = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
    raise DataError(
        f"There is no file or folder {name}.{suggest(path.name, neighbours)} "
        "Give the path of a CSV or Parquet file, a folder of them, or a glob."
    )


def _is_hidden(path: Path) -> bool:
    """Writers leave markers such as _SUCCESS and .crc files beside the data."""
    return any(part.startswith((".", "_")) and "=" not in part for part in path.parts)


def _are_parquet(paths: list[Path]) -> bool:
    try:
        kinds = {is_parquet(path): path for path in paths}
    except OSError as error:
        raise DataError(f"Can't read {error.filename}: {error.strerror}.") from None
    if len(kinds) > 1:
        raise DataError(
            f"{kinds[True]} is Parquet but {kinds[False]} is not. Move one of them, or choose "
            "the files with a glob such as '*.parquet'."
        )
    return True in kinds


def _spooled(source: Source, destination: Path) -> Table:
    name, blocks = _arrow_blocks(source)
    writer = None
    try:
        for block in blocks:
            writer = writer or pq.ParquetWriter(destination, block.schema)
            writer.write_table(block.cast(writer.schema), _ROWS_PER_GROUP)
    except (pa.ArrowException, ValueError) as error:
        raise DataError(f"A column of {name} doesn't have one type: {error}. Convert it.") from None
    finally:
        if writer:
            writer.close()
    if writer is None:
        raise DataError(f"{name.capitalize()} has no rows.")
    return open_parquet(name, [destination])


def _arrow_blocks(source: Source) -> tuple[str, Iterable[pa.Table]]:
    pandas, datasets = sys.modules.get("pandas"), sys.modules.get("ray.data")
    if isinstance(source, pa.Table):
        return "the Arrow table", [source]
    if pandas and isinstance(source, pandas.DataFrame):
        return "the DataFrame", map(_frame_to_arrow, [source])
    if datasets and isinstance(source, datasets.Dataset):
        return "the Ray Dataset", _dataset_blocks(source)
    raise DataError(
        f"The data is a {type(source).__name__}. "
        "Give a path, a pandas DataFrame, an Arrow table or a Ray Dataset."
    )


def _frame_to_arrow(frame: Any) -> pa.Table:
    columns = [from_pandas(series) for _, series in frame.items()]
    # Parquet keeps only text as categories, so the mark says that a 3 is not a quantity.
    marks = [{CATEGORY_MARK: b"1"} if str(kind) == "category" else None for kind in frame.dtypes]
    fields = [
        pa.field(str(name), column.type, metadata=mark)
        for name, column, mark in zip(frame.columns, columns, marks, strict=True)
    ]
    return pa.Table.from_arrays(columns, schema=pa.schema(fields))


def _dataset_blocks(dataset: Any) -> Iterable[pa.Table]:
    """Drained before any worker starts, so that the two never compete for CPUs."""
    options = dataset.context.execution_options
    before, options.preserve_order = options.preserve_order, True  # or the split would vary
    try:
        yield from dataset.iter_batches(batch_size=_ROWS_PER_GROUP, batch_format="pyarrow")
    finally:
        options.preserve_order = before


def _new_file(scratch: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=scratch)) / "table.parquet"
