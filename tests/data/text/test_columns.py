from datetime import UTC, date, datetime

import pytest

from raygpu.errors import DataError


@pytest.mark.parametrize(
    ("cells", "type", "values"),
    [
        (["1", "+2", "\u22123", ""], "int64", [1, 2, -3, None]),
        ([2**63 - 1, -(2**63)], "int64", [2**63 - 1, -(2**63)]),
        (["1,234,567", "1,000", "1 000"], "int64", [1234567, 1000, 1000]),
        (["1.234.567", "1.000"], "int64", [1234567, 1000]),
        (["1", ".5", "1e3", "-inf"], "double", [1, 0.5, 1000, float("-inf")]),
        (["1,234.5", "1'000.25", "1.234"], "double", [1234.5, 1000.25, 1.234]),
        (["1.234,5", "1\u00a0000,25", "1.234"], "double", [1234.5, 1000.25, 1234]),
        (["0.5", 10**20], "double", [0.5, 1e20]),
        (["1", "NA", "?", "None", "#DIV/0!", "-"], "int64", [1, *[None] * 5]),
        (["TRUE", "false", "tRuE", "NA"], "bool", [True, False, True, None]),
        (["", "NA"], "double", [None, None]),
    ],
)
def test_typed_columns(read_column, cells, type, values):
    assert read_column(*cells) == (type, values)


@pytest.mark.parametrize(
    "cells",
    [
        ["yes", "No"],
        ["true", "false", "maybe"],
        ["1", "02", "3"],
        ["1", str(2**63)],
        ["0x1f", "0x20"],
        ["3.11.10", "3.12.11"],
        ["None", "Mild", "?", "-"],
        ["US", "NA", "DE"],
        ["1", "2", "3", "4", "5", "A1", "B2", "C3", "D4"],
    ],
)
def test_text_keeps_its_spelling(read_column, cells):
    assert read_column(*cells) == ("string", cells)


def test_missing_in_text(read_column):
    cells = ["MALE", "NA", "N/A", "null", "", "?"]
    assert read_column(*cells)[1] == ["MALE", None, None, None, None, "?"]
    assert read_column(*cells, text_columns=["x"], missing=["?"])[1] == [*cells[:4], None, None]


def test_stray_word_among_numbers(read_column, tiny_blocks):
    cells = [*range(30), "tbd"]
    with pytest.raises(DataError) as raised:
        read_column(*cells)
    assert "1.csv, line 32: column 'x' has 'tbd' among numbers" in str(raised.value)
    assert 'TextOptions(missing=["tbd"]) or --read missing=tbd' in str(raised.value)
    assert read_column(*cells, missing=["tbd"]) == ("int64", [*range(30), None])
    assert read_column(*cells, text_columns=["x"]) == ("string", list(map(str, cells)))


def test_last_row_decides_the_type(read_column, tiny_blocks):
    assert read_column(*range(30), "0.5") == ("double", [*range(30), 0.5])


@pytest.mark.parametrize(
    ("cell", "option", "choice", "value"),
    [
        ("1.234", "decimal", ".", 1.234),
        ("1.234", "decimal", ",", 1234),
        ("1,234", "decimal", ".", 1234),
        ("1,234", "decimal", ",", 1.234),
        ("01/02/2024", "date_order", "dmy", date(2024, 2, 1)),
        ("01/02/2024", "date_order", "mdy", date(2024, 1, 2)),
    ],
)
def test_option_settles_a_doubt(read_column, cell, option, choice, value):
    with pytest.raises(DataError, match=f"line 2: .* two ways.*--read {option}={choice}"):
        read_column(cell)
    assert read_column(cell, **{option: choice})[1] == [value]


def test_other_columns_settle_a_doubt(read):
    table = read("a;b;c;d\n1.234;2,5;01/02/2024;01/31/2024\n")
    assert (table["a"], table["c"]) == ([1234], [date(2024, 1, 2)])


def test_between_commas_a_point_is_decimal(read_column):
    assert read_column("1.234", separator=",") == ("double", [1.234])


@pytest.mark.parametrize(
    "cell",
    [
        *("2024-01-31", "2024/1/31", "31.01.2024", "31-01-2024", "1/31/2024", "1/31/24"),
        *("31 Jan 2024", "31-JAN-24", "January 31, 2024"),
    ],
)
def test_dates(read_column, cell):
    assert read_column(cell, "NA") == ("date32[day]", [date(2024, 1, 31), None])


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("2024-01-31T10:30", datetime(2024, 1, 31, 10, 30)),
        ("2024-01-31 10:30:05.123456789", datetime(2024, 1, 31, 10, 30, 5, 123456)),
        ("1/31/2024 12:05 AM", datetime(2024, 1, 31, 0, 5)),
        ("1/31/2024 1:05:09 pm", datetime(2024, 1, 31, 13, 5, 9)),
        ("2024-01-31T10:30:00+02:00", datetime(2024, 1, 31, 8, 30, tzinfo=UTC)),
        ("31.01.2024 10:30 UTC", datetime(2024, 1, 31, 10, 30, tzinfo=UTC)),
    ],
)
def test_times(read_column, cell, value):
    assert read_column(cell)[1] == [value]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.5", "2,5"], "which needs a decimal comma, but .* line 2"),
        (["31/01/2024", "01/31/2024"], "which needs the month first"),
        (["2024-01-31", "2024-02-30", "2024-03-01"], "doesn't exist"),
        (["2024-01-31", "soon", "2024-03-01"], "among dates"),
        (["2024-01-31 10:00Z", "2024-01-31 10:00"], "without a time zone"),
        (["1", "$2.50"], "currency"),
        (["1", "12%"], "percent"),
        (["1.5", "007"], "leading zero"),
    ],
)
def test_unreadable_value_is_named(read_column, cells, message):
    with pytest.raises(DataError, match=f"line 3: column 'x' has .*{message}"):
        read_column(*cells)


def test_value_against_the_option(read_column):
    with pytest.raises(DataError, match="needs a decimal point, but decimal is set to ','"):
        read_column("1.5", decimal=",")
