"""Where records begin and end in delimited text.

Arrow's parser reports no line numbers, and lets a stray quote swallow the rows after it. So
text is cut into blocks of well-formed records here before Arrow sees it. The slow `split` only
serves a file's first lines and error messages.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from raygpu.errors import DataError

MAX_COLUMNS = 20_000
MAX_RECORD_CHARACTERS = 8_000_000
# Trimmed from values and names. Fixed-width exports pad with NULs.
PADDING = " \t\n\u00a0\u202f\u3000\ufeff\0"

_QUOTED = r'"[^"]*+"(?:"[^"]*+")*'


class Record(NamedTuple):
    line: int
    fields: list[str]


class Block(NamedTuple):
    """Whole records, the first of which starts on `line`."""

    line: int
    text: str


class Grammar:
    """The records of one separator. A quote opens a field only at its start, after any spaces."""

    def __init__(self, separator: str) -> None:
        self.separator = separator
        mark = re.escape(separator)
        spaces = "" if separator == " " else " *+"
        field = rf'(?:{spaces}{_QUOTED}{spaces}|{spaces}(?!")[^{mark}\n]*+)'
        self._field = re.compile(rf"({field})([{mark}\n])")
        self._records = re.compile(rf"(?>(?:{field}{mark}){{0,{MAX_COLUMNS}}}{field}\n)*")
        self._spaced_quotes = re.compile(rf"(?<![^{mark}\n]){spaces}({_QUOTED})")

    def split(self, block: Block) -> Iterator[Record]:
        """The records up to the first malformed one, or through the first that is too wide."""
        line, start, position, fields = block.line, 0, 0, []
        while match := self._field.match(block.text, position):
            fields.append(_unquote(match[1]))
            position = match.end()
            if len(fields) > MAX_COLUMNS:
                yield Record(line, fields)
                return
            if match[2] == "\n":
                yield Record(line, fields)
                line += block.text.count("\n", start, position)
                start, fields = position, []

    def blocks(self, path: Path, pieces: Iterable[str], line: int, size: int) -> Iterator[Block]:
        """The text, which starts on `line`, in blocks of about `size` characters."""
        rest = ""
        for piece in _regroup(chain(pieces, ["\n"]), size):
            text = rest + piece
            end = self._end_of_records(text)
            block, rest = Block(line, self._tighten(text[:end])), text[end:]
            line += block.text.count("\n")
            if end:
                yield block
            if len(rest) > MAX_RECORD_CHARACTERS:
                break
        if rest:
            raise self._malformed(path, Block(line, rest))

    def _end_of_records(self, text: str) -> int:
        if '"' not in text:
            return text.rfind("\n") + 1
        match = self._records.match(text)
        return match.end() if match else 0

    def _tighten(self, text: str) -> str:
        """Drop spaces before opening quotes, which would make Arrow take the quotes as text."""
        return self._spaced_quotes.sub(r"\1", text) if '"' in text and ' "' in text else text

    def _malformed(self, path: Path, rest: Block) -> DataError:
        if not 0 <= rest.text.find("\n") <= MAX_RECORD_CHARACTERS:
            return too_long(path, rest.line)
        if next(self.split(rest), None):
            return too_wide(path, rest.line)
        return DataError(
            f"{path}, line {rest.line}: a field opens with a quote and doesn't end with one. "
            'Close the quote, and write any quote inside the field twice ("").'
        )


def too_long(path: Path, line: int) -> DataError:
    return DataError(
        f"{path}, line {line} is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. "
        "Check that the file is delimited text with one row a line."
    )


def too_wide(path: Path, line: int) -> DataError:
    return DataError(
        f"{path}, line {line} has more than the limit of {MAX_COLUMNS:,} columns. "
        "Check its separator, or save the table as Parquet."
    )


def _unquote(field: str) -> str:
    field = field.strip(" ")
    return (field[1:-1].replace('""', '"') if field.startswith('"') else field).strip(PADDING)


def _regroup(pieces: Iterable[str], size: int) -> Iterator[str]:
    held: list[str] = []
    for piece in pieces:
        held.append(piece)
        if sum(map(len, held)) >= size:
            yield "".join(held)
            held = []
    yield "".join(held)
