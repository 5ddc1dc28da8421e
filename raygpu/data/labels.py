"""The label: what kind of task it sets, its classes, and which rows have one."""

from collections.abc import Iterator
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raygpu.data.encoding import Column, Floats, kind_of
from raygpu.data.table import Table
from raygpu.errors import DataError

Task = Literal["binary", "multiclass", "regression"]
TASKS: tuple[Task, ...] = get_args(Task)

MOST_CLASSES = 1000
# Whole numbers with more distinct values than this are taken for a quantity.
MOST_INFERRED_CLASSES = 20
# Fixed, because the split's random draws follow the blocks.
_BLOCK_ROWS = 2**20


def infer_label(table: Table, name: str, task: Task | None) -> tuple[Column, Task]:
    data_type = table.schema.field(name).type
    kind = kind_of(data_type)
    if kind not in ("number", "category") or (task == "regression" and kind == "category"):
        wanted = "numbers" if task == "regression" else "numbers, text or true and false"
        raise DataError(f"The label {name!r} holds {data_type}. It must hold {wanted}.")
    if task == "regression":
        return Column(name, "number"), task
    values = _distinct(table, name)
    if len(values) < 2:
        found = f"only the value {values[0]!r}" if values else "no values"
        raise DataError(
            f"The label {name!r} has {found} in {table.name}, so nothing can be learnt."
        )
    if task is None and kind == "number" and not _look_like_classes(values):
        return Column(name, "number"), "regression"
    if len(values) > MOST_CLASSES or (task == "binary" and len(values) > 2):
        count = f"over {MOST_CLASSES:,}" if len(values) > MOST_CLASSES else len(values)
        raise DataError(
            f"The label {name!r} has {count} distinct values, such as {values[:5]}: too many "
            f"for {task or 'classification'}. Choose another label or task."
        )
    return Column(name, "category", values), task or (
        "binary" if len(values) == 2 else "multiclass"
    )


def label_blocks(table: Table, label: Column, weight: str | None) -> Iterator[Floats]:
    """The encoded labels, with NaN where there is none. Checks them and the weights on the way."""
    for block in table.blocks([label.name, *filter(None, [weight])], rows=_BLOCK_ROWS):
        raw = _without_blanks(block.column(label.name))
        try:
            labels = label.encode(raw)
        except ValueError as error:
            raise DataError(f"In {table.name}: {error}") from None
        unknown = np.isnan(labels) & np.asarray(raw.is_valid())
        if label.categories and unknown.any():
            raise DataError(
                f"{table.name} has the label {raw[int(unknown.argmax())].as_py()!r}, which the "
                f"training data lacks: it has {list(label.categories)[:20]}. Spell them alike."
            )
        if (np.abs(labels) >= 1e37).any():
            raise DataError(f"The label {label.name!r} is infinite in some rows of {table.name}.")
        if weight:
            _check_weights(block.column(weight), ~np.isnan(labels), weight, table.name)
        yield labels


def strata(labels: Floats, label: Column) -> NDArray[np.int64]:
    """Each row's class for the split: 0 in a regression, and -1 for a row with no label."""
    classes = labels if label.categories else np.zeros_like(labels)
    return np.where(np.isnan(labels), -1, classes).astype(np.int64)


def _distinct(table: Table, name: str) -> list[Any]:
    """Sorted. Gives up once there are too many to be classes."""
    found: set[Any] = set()
    for block in table.blocks([name], rows=_BLOCK_ROWS):
        values = _without_blanks(block.column(name)).drop_null()
        found.update(pc.unique(values)[: MOST_CLASSES + 1].to_pylist())
        if len(found) > MOST_CLASSES:
            break
    return sorted(int(v) if isinstance(v, float) and v.is_integer() else v for v in found)


def _without_blanks(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """With NaN and empty text as null, and in a type that JSON can hold."""
    if kind_of(values.type) == "category":
        values = values.cast(pa.string())
        return pc.if_else(pc.equal(pc.utf8_trim_whitespace(values), ""), None, values)
    if pa.types.is_floating(values.type) or pa.types.is_decimal(values.type):
        values = values.cast(pa.float64(), safe=False)
        return pc.if_else(pc.is_nan(values), None, values)
    return values


def _look_like_classes(values: list[Any]) -> bool:
    return len(values) <= MOST_INFERRED_CLASSES and all(isinstance(v, int) for v in values)


def _check_weights(values: pa.ChunkedArray, used: NDArray[np.bool_], name: str, table: str) -> None:
    weights = Column(name, "number").encode(values) if kind_of(values.type) == "number" else None
    if weights is None or not ((weights[used] >= 0) & (weights[used] < 1e37)).all():
        raise DataError(
            f"The weight {name!r} must be a finite number, 0 or more, in each row of {table}."
        )
