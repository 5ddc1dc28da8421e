"""From the census of all files to each column's type and the way to read its values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from raygpu.data.encoding import Column as Feature
from raygpu.data.text import missing
from raygpu.data.text.census import Census, Clock, Shape
from raygpu.data.text.conventions import DATE_ORDER, DECIMAL
from raygpu.data.text.dates import parse_dates
from raygpu.data.text.kinds import Kind, find_kind
from raygpu.data.text.numbers import parse_numbers
from raygpu.data.text.options import TextOptions, spell
from raygpu.errors import DataError

_REALS = {Shape.POINT_REAL, Shape.COMMA_REAL, Shape.MARKLESS_REAL, Shape.LONG_INTEGER}
_MISSING_WORDS = set(missing.ALWAYS) - {""}

# Field metadata, so that a table read `like` this one treats NA the same way.
_NA = b"raygpu.na"
_CATEGORY, _MISSING = b"category", b"missing"


@dataclass(frozen=True)
class Column:
    field: pa.Field
    missing: Sequence[str]
    parse: Callable[[pa.Array], pa.Array]

    def read(self, cells: pa.Array) -> pa.Array:
        is_missing = pc.is_in(cells, pa.array(self.missing))
        return self.parse(pc.if_else(is_missing, None, cells) if is_missing.true_count else cells)


class Planner:
    """Plans columns together, since one column's 31/01 or 2,5 settles another's doubt."""

    def __init__(
        self, files: Sequence[Mapping[str, Census]], options: TextOptions, like: pa.Schema | None
    ) -> None:
        self._options = options
        self._like = {field.name: field for field in like or ()}
        self._whole = {name: Census.merge(file[name] for file in files) for name in files[0]}
        self._kinds = {name: self._kind(name, [file[name] for file in files]) for name in files[0]}
        self._decimals = set(DECIMAL.proven(self._of_kind(Kind.NUMBER)))
        self._orders = set(DATE_ORDER.proven(self._of_kind(Kind.DATE)))

    def plan(self, name: str) -> Column:
        match self._kinds[name]:
            case Kind.NUMBER:
                return self._numbers(name, self._whole[name])
            case Kind.DATE:
                return self._dates(name, self._whole[name])
            case Kind.BOOLEAN:
                return self._typed(name, pa.bool_(), lambda values: values.cast(pa.bool_()))
            case Kind.TEXT:
                return self._text(name)
            case Kind.EMPTY:
                type = self._like[name].type if name in self._like else pa.float64()
                return self._typed(name, type, lambda values: pa.nulls(len(values), type))

    def _kind(self, name: str, by_file: Sequence[Census]) -> Kind:
        was_text = name in self._like and _is_text(self._like[name].type)
        if was_text or name in (self._options.text_columns or ()):
            return Kind.TEXT
        return find_kind(self._whole[name], by_file)

    def _of_kind(self, kind: Kind) -> list[Census]:
        return [census for name, census in self._whole.items() if self._kinds[name] is kind]

    def _numbers(self, name: str, census: Census) -> Column:
        decimal = DECIMAL.choose(census, self._options.decimal, self._likely_decimal(census))
        three_places = Shape.POINT_OR_THOUSANDS if decimal == "." else Shape.COMMA_OR_THOUSANDS
        type = pa.float64() if census.count({*_REALS, three_places}) else pa.int64()
        return self._typed(name, type, partial(parse_numbers, type=type, decimal=decimal))

    def _likely_decimal(self, census: Census) -> str | None:
        point = census.example([Shape.POINT_OR_THOUSANDS])
        if point and point.layout.grammar.separator == ",":
            # Between commas, 1.234 is a fraction unless something speaks for decimal commas.
            has_commas = "," in self._decimals or census.counts[Shape.COMMA_OR_THOUSANDS]
            return None if has_commas else "."
        return _only(self._decimals)

    def _dates(self, name: str, census: Census) -> Column:
        order = DATE_ORDER.choose(census, self._options.date_order, _only(self._orders))
        type = _date_type(census)
        return self._typed(name, type, partial(parse_dates, type=type, order=order))

    def _typed(self, name: str, type: pa.DataType, parse: Callable[[pa.Array], pa.Array]) -> Column:
        spellings = (*missing.AMONG_TYPED, *(self._options.missing or ()))
        return Column(pa.field(name, type), spellings, parse)

    def _text(self, name: str) -> Column:
        earlier = (self._like[name].metadata or {}) if name in self._like else {}
        na = earlier.get(_NA, _CATEGORY if self._whole[name].counts[Shape.NA_PEER] else _MISSING)
        usual = missing.ALWAYS if na == _CATEGORY else (*missing.ALWAYS, "NA")
        is_verbatim = name in (self._options.text_columns or ())
        spellings = (*([""] if is_verbatim else usual), *(self._options.missing or ()))
        return Column(pa.field(name, pa.string(), metadata={_NA: na}), spellings, lambda v: v)


def text_field(name: str, categories: Sequence[str]) -> pa.Field:
    """For `like`: a column that was text, and held these."""
    return pa.field(name, pa.string(), metadata={_NA: _CATEGORY} if "NA" in categories else None)


def as_in_training(
    options: TextOptions | None, features: Sequence[Feature]
) -> tuple[TextOptions, pa.Schema]:
    """The options and the `like` under which a file's categories keep the spellings they had."""
    words = {
        f.name: f.categories for f in features if f.categories and isinstance(f.categories[0], str)
    }
    # A category such as "N/A" was read as it stood, and must be again.
    verbatim = [name for name, known in words.items() if _MISSING_WORDS.intersection(known)]
    options = options or TextOptions()
    options = replace(options, text_columns=[*(options.text_columns or ()), *verbatim])
    return options, pa.schema(map(text_field, words, words.values()))


def _date_type(census: Census) -> pa.DataType:
    zoned, local = census.example([Clock.ZONED]), census.example([Clock.LOCAL, Clock.NONE])
    if zoned and local:
        raise DataError(
            f"{local} without a time zone, but {zoned}. Write the column in one way, "
            f"or keep it as text with {spell('text_columns', local.column)}."
        )
    if zoned:
        return pa.timestamp("us", "UTC")
    return pa.timestamp("us") if census.counts[Clock.LOCAL] else pa.date32()


def _is_text(type: pa.DataType) -> bool:
    values = type.value_type if pa.types.is_dictionary(type) else type
    return values in (pa.string(), pa.large_string(), pa.string_view())


def _only(choices: set[str]) -> str | None:
    return next(iter(choices)) if len(choices) == 1 else None
