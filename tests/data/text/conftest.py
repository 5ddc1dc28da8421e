import pyarrow as pa
import pytest

from raygpu.data.text import TextOptions, cells, decoding, read_files
from raygpu.storage.disk import DiskLocation


@pytest.fixture(scope="session")
def read_table(tmp_path_factory):
    """Read files with these contents, named 1.csv and up, and return the table."""
    folder = tmp_path_factory.mktemp("text")

    def read_table(*contents, like=None, **options):
        paths = [folder / f"{number + 1}.csv" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        blocks = read_files(list(map(DiskLocation.of, paths)), TextOptions(**options), like)
        return pa.concat_tables(block for _, block in blocks)

    return read_table


@pytest.fixture(scope="session")
def read(read_table):
    return lambda *contents, **options: read_table(*contents, **options).to_pydict()


@pytest.fixture(scope="session")
def read_column(read_table):
    """The type's name and the values of a column x with these cells, beside a row number."""

    def read_column(*values, separator=";", **options):
        rows = "".join(f'{n}{separator}"{value}"\n' for n, value in enumerate(values))
        column = read_table(f"n{separator}x\n{rows}", **options)["x"]
        return str(column.type), column.to_pylist()

    return read_column


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Make a few lines span many reads and blocks."""
    monkeypatch.setattr(decoding, "CHUNK_BYTES", 17)
    monkeypatch.setattr(cells, "_MAX_BLOCK", 40)
