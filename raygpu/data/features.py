"""Choosing features, and one dictionary of categories for the whole input."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raygpu.data.encoding import Column, Kind, kind_of
from raygpu.data.split import Rows
from raygpu.data.table import CATEGORY_MARK
from raygpu.data.text import dates, numbers
from raygpu.errors import DataError

MOST_CATEGORIES = 100_000
# With fewer values than this, all of them being different says nothing.
_FEWEST_TO_JUDGE = 50
_FEWEST_QUANTITIES = 10
_QUANTITIES = {
    "numbers": (numbers.SHORT_INTEGER, numbers.POINT_REAL, numbers.COMMA_REAL),
    "dates": (dates.PLAIN, dates.DAY_FIRST, dates.MONTH_FIRST),
}
_STRETCH_ROWS = 2**18
_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|key|index|idx)$|^id[\W_]|^row[\W_]?(num|number)?$|^unnamed: 0$)"
    r"|[a-z](Id|ID)$"
)


class FeatureChooser:
    """Leaves out columns that can only be memorised, unless the user named the features."""

    def __init__(self, train: Rows, sample: pa.Table, *, named: bool) -> None:
        self._train = train
        self._sample = sample
        self._named = named
        self.warnings: list[str] = []

    def choose(self, names: Sequence[str]) -> list[Column]:
        schema = self._train.table.schema
        kinds = {name: _kind(schema.field(name)) for name in names}
        for name in (name for name, kind in kinds.items() if kind is None):
            raise DataError(
                f"Column {name!r} holds {schema.field(name).type}, which can't be a feature. "
                f"Flatten it, or leave it out with drop=[{name!r}] or --drop."
            )
        categories = self._categories([name for name in names if kinds[name] == "category"])
        return [
            Column(name, kind, categories.get(name, ()))
            for name, kind in kinds.items()
            if kind and (name in categories if kind == "category" else self._keeps_number(name))
        ]

    def _categories(self, names: list[str]) -> dict[str, list[Any]]:
        """From training rows only: XGBoost would bin a code that it never saw as another one."""
        found: dict[str, set[Any]] = {name: set() for name in names}
        filled = dict.fromkeys(names, 0)
        for block in self._train.blocks(names) if names else ():
            for name in (name for name in names if len(found[name]) <= MOST_CATEGORIES):
                values = _comparable(block.column(name), name).drop_null()
                found[name].update(pc.unique(values).to_pylist())
                filled[name] += len(values)
        kept = [name for name in names if self._keeps_text(name, len(found[name]), filled[name])]
        for name in kept:
            self._warn_if_mistyped(name, found[name])
        return {name: sorted(found[name]) for name in kept}

    def _warn_if_mistyped(self, name: str, values: set[Any]) -> None:
        """JSON, Parquet and pandas say what is text, and their writers are often wrong."""
        if len(values) < _FEWEST_QUANTITIES or not isinstance(next(iter(values)), str):
            return
        texts = pa.array(list(values))
        for what, forms in _QUANTITIES.items():
            if pc.all(pc.match_substring_regex(texts, f"^(?:{'|'.join(forms)})$")).as_py():
                self.warnings.append(
                    f"Column {name!r} holds {what} as text, so they are categories with no order. "
                    f"If they have one, store them as {what}."
                )

    def _keeps_text(self, name: str, distinct: int, filled: int) -> bool:
        if distinct > MOST_CATEGORIES and self._named:
            raise DataError(
                f"Column {name!r} has over {MOST_CATEGORIES:,} categories. Group or drop them."
            )
        if distinct == 0:
            self.warnings.append(f"Column {name!r} is left out: it is empty in the training rows.")
            return False
        mostly_unique = distinct >= _FEWEST_TO_JUDGE and distinct > filled / 2
        if distinct > MOST_CATEGORIES or mostly_unique:
            count = f"over {MOST_CATEGORIES:,}" if distinct > MOST_CATEGORIES else f"{distinct:,}"
            return self._suspect(name, f"an id or free text, with {count} different values")
        return True

    def _keeps_number(self, name: str) -> bool:
        values = self._sample.column(name).drop_null()
        if not pa.types.is_integer(values.type) or len(values) < _FEWEST_TO_JUDGE:
            return True
        if _has_repeats(values):
            return True
        # A sample may take just one row of each group, so a stretch is read whole as well.
        stretch = next(self._train.table.blocks([name], stop=_STRETCH_ROWS, rows=_STRETCH_ROWS))
        if _has_repeats(stretch.column(name).drop_null()):
            return True
        if _ID_NAME.search(name):
            return self._suspect(name, "an id, with another value in each row")
        ordered = np.asarray(values, dtype=np.float64)
        if np.ptp(ordered) < 2 * self._train.table.rows or (np.diff(ordered) > 0).all():
            # It may be a true measure, such as a day's number, so only its name would convict it.
            self.warnings.append(
                f"Column {name!r} looks like an id: it counts the rows. "
                f"If it is one, leave it out with drop=[{name!r}] or --drop."
            )
        return True

    def _suspect(self, name: str, what: str) -> bool:
        action = (
            "It is kept, as asked." if self._named else "It is left out; `features` can keep it."
        )
        self.warnings.append(f"Column {name!r} looks like {what}. {action}")
        return self._named


def _has_repeats(values: pa.ChunkedArray) -> bool:
    return len(pc.unique(values)) < len(values)


def _kind(field: pa.Field) -> Kind | None:
    is_marked = CATEGORY_MARK in (field.metadata or {}) and pa.types.is_integer(field.type)
    return "category" if is_marked else kind_of(field.type)


def _comparable(values: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    if pa.types.is_integer(values.type):
        return values
    try:
        return values.cast(pa.string())
    except pa.ArrowInvalid:
        raise DataError(
            f"Column {name!r} holds bytes that are not text, and can't be a feature. "
            f"Leave it out with drop=[{name!r}] or --drop."
        ) from None
