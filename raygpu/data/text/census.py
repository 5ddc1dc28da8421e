"""The first pass: how many values of each shape a column holds, with an example of each."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from raygpu.data.text import dates, missing, numbers
from raygpu.data.text.cells import Cell, read_cells
from raygpu.data.text.layout import Layout
from raygpu.data.text.options import TextOptions, spell
from raygpu.errors import DataError

FEW_WORDS = 3
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt):?", re.IGNORECASE)


class Shape(Enum):
    """A value has the first shape that it matches. The common ones are early, for speed."""

    SHORT_INTEGER = numbers.SHORT_INTEGER
    POINT_OR_THOUSANDS = numbers.POINT_OR_THOUSANDS
    POINT_REAL = numbers.POINT_REAL
    BOOLEAN = "(?i:true|false)"
    MARKLESS_REAL = numbers.MARKLESS_REAL
    NA_PEER = missing.NA_PEERS
    DIGITLESS_WORD = r"\D*"
    COMMA_OR_THOUSANDS = numbers.COMMA_OR_THOUSANDS
    COMMA_REAL = numbers.COMMA_REAL
    COMMA_THOUSANDS = numbers.COMMA_THOUSANDS
    POINT_THOUSANDS = numbers.POINT_THOUSANDS
    INTEGER = numbers.INTEGER
    LONG_INTEGER = numbers.LONG_INTEGER
    LEADING_ZERO = numbers.LEADING_ZERO
    PADDED_REAL = numbers.PADDED_REAL
    AMOUNT = numbers.AMOUNT
    VERSION = dates.VERSION
    PLAIN_DATE = dates.PLAIN
    EITHER_ORDER = dates.EITHER_ORDER
    DAY_FIRST = dates.DAY_FIRST
    MONTH_FIRST = dates.MONTH_FIRST
    WORD = "(?s:.*)"


class Clock(Enum):
    """What a date says about the time of day."""

    ZONED = dates.WITH_ZONE
    LOCAL = dates.WITH_TIME
    NONE = ".*"


WORDS = {Shape.NA_PEER, Shape.DIGITLESS_WORD, Shape.VERSION, Shape.WORD}
DATES = {Shape.PLAIN_DATE, Shape.EITHER_ORDER, Shape.DAY_FIRST, Shape.MONTH_FIRST}
NUMBERS = set(Shape) - WORDS - DATES - {Shape.BOOLEAN}


@dataclass
class Census:
    """One column's values, apart from those that may mean missing."""

    counts: Counter[Enum] = field(default_factory=Counter)
    examples: dict[Enum, Cell] = field(default_factory=dict)
    words: set[str] = field(default_factory=set)
    """Distinct words, collected until there are more than a few."""

    @classmethod
    def merge(cls, parts: Iterable[Self]) -> Self:
        whole = cls()
        for part in parts:
            whole.counts += part.counts
            whole.examples = part.examples | whole.examples
            whole.words |= part.words
        return whole

    def count(self, shapes: Iterable[Enum] = Shape) -> int:
        return sum(self.counts[shape] for shape in shapes)

    def example(self, shapes: Iterable[Enum]) -> Cell | None:
        wanted = set(shapes)
        return next((cell for shape, cell in self.examples.items() if shape in wanted), None)

    def add(self, layout: Layout, column: str, values: pa.Array, skipped: pa.Array) -> None:
        counted = pc.value_counts(values)
        counted = counted.filter(pc.invert(pc.is_in(counted.field("values"), skipped)))
        for shape, group in _group(counted, Shape):
            self._note(shape, group, layout, column)
            if shape in DATES:
                for clock, subgroup in _group(group, Clock):
                    self._note(clock, subgroup, layout, column)
            elif shape in WORDS and len(self.words) <= FEW_WORDS:
                self.words.update(group.field("values")[: FEW_WORDS + 1].to_pylist())

    def _note(self, shape: Enum, group: pa.StructArray, layout: Layout, column: str) -> None:
        self.counts[shape] += pc.sum(group.field("counts")).as_py()
        self.examples.setdefault(shape, Cell(layout, column, group.field("values")[0].as_py()))


def take_census(layout: Layout, options: TextOptions) -> dict[str, Census]:
    columns = {name: Census() for name in layout.names}
    skipped = pa.array([*missing.AMONG_TYPED, *(options.missing or ())])
    batch = None
    for batch in read_cells(layout):
        for name, values in zip(layout.names, batch.columns, strict=True):
            columns[name].add(layout, name, values, skipped)
    if batch is not None and any(census.count(NUMBERS) for census in columns.values()):
        _refuse_totals(layout, batch, options)
    return columns


def _group(counted: pa.StructArray, shapes: type[Enum]) -> Iterator[tuple[Enum, pa.StructArray]]:
    for shape in shapes:
        if not len(counted):
            return
        matches = pc.match_substring_regex(counted.field("values"), f"^(?:{shape.value})$")
        if matches.true_count:
            yield shape, counted.filter(matches)
            counted = counted.filter(pc.invert(matches))


def _refuse_totals(layout: Layout, last: pa.RecordBatch, options: TextOptions) -> None:
    """A spreadsheet's row of sums would otherwise pass for one more example."""
    row = last[-1:].to_pylist()[0]
    name, value = next((name, value) for name, value in row.items() if value)
    is_kept = name in (options.text_columns or ())
    if _TOTAL.fullmatch(value) and pc.equal(last[name], value).true_count == 1 and not is_kept:
        raise DataError(
            f"{Cell(layout, name, value)} in the last row, which looks like a row of totals. "
            f"Remove the row, or keep it with {spell('text_columns', name)}."
        )
