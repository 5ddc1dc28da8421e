"""How numbers are spelled, as RE2 patterns, and how to read them."""

import pyarrow as pa
import pyarrow.compute as pc

_SIGN = "[-+\u2212]?"
_SPACE = "[ '\u2019\u00a0\u202f]"
_LEAD = r"[1-9]\d{0,2}"
_EXPONENT = r"(?:[eE][-+]?\d+)?"


def _int64() -> str:
    """Digits without a leading zero, up to the largest int64."""
    top = str(2**63 - 1)
    below = (
        rf"{top[:n]}[{int(n == 0)}-{int(digit) - 1}]\d{{{len(top) - n - 1}}}"
        for n, digit in enumerate(top)
        if digit != "0"
    )
    return rf"(?:0|[1-9]\d{{0,17}}|{'|'.join(below)}|{top})"


def _grouped(mark: str) -> str:
    return rf"{_LEAD}(?:{mark}\d{{3}}){{1,5}}"


def _real(decimal: str, thousands: str) -> str:
    whole = rf"(?:0|[1-9]\d*|{_grouped(thousands)}|{_grouped(_SPACE)})"
    return rf"{_SIGN}(?:{whole}{decimal}\d*|{decimal}\d+){_EXPONENT}"


SHORT_INTEGER = r"0|-?[1-9]\d{0,17}"
INTEGER = rf"{_SIGN}(?:{_int64()}|{_grouped(_SPACE)})|-{2**63}"
LONG_INTEGER = rf"{_SIGN}[1-9]\d{{18,}}"
LEADING_ZERO = r"[-+]?0\d+"
PADDED_REAL = r"[-+]?0\d+[.,]\d+"
MARKLESS_REAL = rf"{_SIGN}(?:\d+[eE][-+]?\d+|(?i:inf|infinity))"
POINT_OR_THOUSANDS = rf"{_SIGN}{_LEAD}\.\d{{3}}"
COMMA_OR_THOUSANDS = rf"{_SIGN}{_LEAD},\d{{3}}"
COMMA_THOUSANDS = _SIGN + _grouped(",")
POINT_THOUSANDS = _SIGN + _grouped(r"\.")
POINT_REAL = _real(r"\.", ",")
COMMA_REAL = _real(",", r"\.")

_DIGITS = rf"{_SIGN}\d(?:[\d.,]|{_SPACE})*"
AMOUNT = rf"{_SIGN}\p{{Sc}}{_SPACE}?{_DIGITS}|{_DIGITS}[\p{{Sc}}%-]|\(\p{{Sc}}?{_DIGITS}\)"


def parse_numbers(values: pa.Array, type: pa.DataType, decimal: str) -> pa.Array:
    if decimal == ".":
        try:
            return values.cast(type)
        except pa.ArrowInvalid:
            pass  # thousands separators, or a sign that Arrow doesn't take
    thousands = "," if decimal == "." else r"\."
    bare = pc.replace_substring_regex(values, rf"{thousands}|{_SPACE}|\+", "")
    return pc.replace_substring(pc.replace_substring(bare, ",", "."), "\u2212", "-").cast(type)
