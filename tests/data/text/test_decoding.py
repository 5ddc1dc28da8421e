import bz2
import gzip

import pyarrow as pa
import pytest

from raygpu.errors import DataError, StorageError

TEXT = "city,size\nZürich,1\nCafé €,2\n"
TABLE = {"city": ["Zürich", "Café €"], "size": [1, 2]}


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encoding_is_detected(read, encoding):
    assert read(TEXT.encode(encoding)) == TABLE


@pytest.mark.parametrize(
    "compress", [gzip.compress, bz2.compress, lambda data: pa.compress(data, "zstd", asbytes=True)]
)
def test_compression_is_detected(read, compress):
    assert read(compress(TEXT.encode())) == TABLE


def test_windows_text_may_start_as_ascii(read, tiny_blocks):
    assert read(b"a,b\n" + b"x,1\n" * 50 + b"caf\xe9,2")["a"][-1] == "café"


def test_both_spellings_of_an_accent_are_one_value(read, tiny_blocks):
    assert read("a,b\n" + "e\u0301,1\n" * 40 + "\u00e9,1\n")["a"] == ["\u00e9"] * 41


@pytest.mark.parametrize(
    ("city", "encoding"), [("Москва", "cp1251"), ("東京都", "shift_jis"), ("Wrocław", "cp1250")]
)
def test_other_encodings_need_the_option(read, city, encoding):
    content = f"city,n\nRome,1\n{city},2\n".encode(encoding)
    with pytest.raises(DataError, match=r"1\.csv, line 3.*--read encoding="):
        read(content)
    assert read(content, encoding=encoding)["city"] == ["Rome", city]


def test_mixed_encodings_are_refused(read):
    with pytest.raises(DataError, match="line 3: the text isn't valid utf-8"):
        read(b"a,b\ncaf\xc3\xa9,1\ncaf\xe9,2\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"PK\x03\x04\x14\0\0\0", "is an Excel workbook"),
        (bytes(range(256)), "is a binary file"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n\r\n", "is empty"),
    ],
)
def test_what_is_not_text_is_named(read, content, message):
    with pytest.raises(DataError, match=rf"1\.csv {message}"):
        read(content)


def test_a_cut_archive_is_named(read):
    with pytest.raises(StorageError, match=r"1\.csv: Truncated"):
        read(gzip.compress(b"a,b\n1,2\n" * 50)[:-12])
