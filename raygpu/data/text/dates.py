"""How dates and times are spelled, as RE2 patterns, and how to read them."""

import re
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_NAME = (
    "(?i:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_MONTH = "(?:0?[1-9]|1[0-2])"
_DAY = r"(?:0?[1-9]|[12]\d|3[01])"
_YEAR = r"(?:\d{4}|\d\d)"
_CLOCK = (
    r"(?:[T ]|, )(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,6})\d*)?)?(?: ?(?P<half>(?i:[ap]m)))?"
)
_ZONE = r" ?(?:Z|UTC|GMT|(?P<offset>[-+]\d\d(?::?\d\d)?))"
_TIME = f"(?:{_CLOCK}(?:{_ZONE})?)?"

_PLAIN_FORMS = (
    rf"(?P<year>\d{{4}})[-/.](?P<month>{_MONTH})[-/.](?P<day>{_DAY})",
    rf"(?P<day>{_DAY})\.?[- /]?(?P<month>{_NAME})\.?,?[- /]?(?P<year>{_YEAR})",
    rf"(?P<month>{_NAME})\.?[- ](?P<day>{_DAY}),?[- ](?P<year>{_YEAR})",
)
_ORDERED_FORMS = {
    "dmy": rf"(?P<day>{_DAY})[-/.](?P<month>{_MONTH})[-/.](?P<year>{_YEAR})",
    "mdy": rf"(?P<month>{_MONTH})[-/.](?P<day>{_DAY})[-/.](?P<year>{_YEAR})",
}


def _unnamed(pattern: str) -> str:
    return re.sub(r"\(\?P<\w+>", "(?:", pattern)


# Points and a short year are more often a version, such as 3.11.10, than a date.
VERSION = r"\d\.\d\d?\.\d\d|\d\d\.\d\.\d\d"
PLAIN = _unnamed(f"(?:{'|'.join(_PLAIN_FORMS)}){_TIME}")
EITHER_ORDER = _unnamed(rf"{_MONTH}[-/.]{_MONTH}[-/.]{_YEAR}{_TIME}")
DAY_FIRST = _unnamed(_ORDERED_FORMS["dmy"] + _TIME)
MONTH_FIRST = _unnamed(_ORDERED_FORMS["mdy"] + _TIME)
WITH_ZONE = _unnamed(f".*{_CLOCK}{_ZONE}")
WITH_TIME = _unnamed(f".*{_CLOCK}")


def parse_dates(values: pa.Array, type: pa.DataType, order: str) -> pa.Array:
    """Raises ArrowInvalid for a day or time that doesn't exist."""
    with suppress(pa.ArrowInvalid):
        return values.cast(type)  # ISO 8601 needs no rewriting
    encoded = values.dictionary_encode()
    forms = (*_PLAIN_FORMS, _ORDERED_FORMS[order])
    rewritten = (_to_iso(encoded.dictionary, form, type) for form in forms)
    return pc.coalesce(*rewritten).cast(type).take(encoded.indices)


def _to_iso(values: pa.Array, form: str, type: pa.DataType) -> pa.Array:
    """The values of this form in ISO 8601, and null for the rest."""
    found = pc.extract_regex(values, f"^{form}{_TIME}$")
    part = dict(zip((field.name for field in found.type), found.flatten(), strict=True))
    date = _join(_year(part["year"]), "-", _month(part["month"]), "-", _two(part["day"]))
    if type == pa.date32():
        return date
    hour, fraction = _hour(part["hour"], part["half"]), pc.utf8_rpad(part["fraction"], 6, "0")
    zone = pc.if_else(pc.equal(part["offset"], ""), "Z", part["offset"]) if type.tz else ""
    minute, second = _two(part["minute"]), _two(part["second"])
    return _join(date, "T", hour, ":", minute, ":", second, ".", fraction, zone)


def _year(years: pa.Array) -> pa.Array:
    century = pc.if_else(pc.less(years, "69"), "20", "19")  # POSIX's rule for short years
    return pc.if_else(pc.equal(pc.binary_length(years), 2), _join(century, years), years)


def _month(months: pa.Array) -> pa.Array:
    index = pc.index_in(pc.utf8_lower(pc.utf8_slice_codeunits(months, 0, 3)), pa.array(_MONTHS))
    return _two(pc.coalesce(pc.add(index, 1).cast(pa.string()), months))


def _hour(hours: pa.Array, half: pa.Array) -> pa.Array:
    hour, half = _two(hours).cast(pa.int64()), pc.utf8_lower(half)
    is_midnight = pc.and_(pc.equal(half, "am"), pc.equal(hour, 12))
    is_afternoon = pc.and_(pc.equal(half, "pm"), pc.less(hour, 12))
    hour = pc.if_else(is_midnight, 0, pc.if_else(is_afternoon, pc.add(hour, 12), hour))
    return _two(hour.cast(pa.string()))


def _two(digits: pa.Array) -> pa.Array:
    return pc.utf8_lpad(digits, 2, "0")


def _join(*parts: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")
