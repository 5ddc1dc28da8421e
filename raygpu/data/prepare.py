"""From a user's tables to training and validation rows with an encoding, in bounded memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raygpu.console import counted
from raygpu.data import labels
from raygpu.data.encoding import Column, Encoding
from raygpu.data.features import FeatureChooser
from raygpu.data.labels import Task
from raygpu.data.leaks import leak_warnings
from raygpu.data.sources import Source, check_warehouse, digest, open_table
from raygpu.data.split import Holdout, Rows
from raygpu.data.table import Table, find_column
from raygpu.data.text import TextOptions
from raygpu.data.text.columns import as_in_training
from raygpu.errors import DataError

_SAMPLE_ROWS = 10_000
_EXAMPLE_ROWS = 5


@dataclass(frozen=True)
class DataSpec:
    data: Source
    label: str
    validation: Source | None
    holdout: float
    features: Sequence[str] | None
    drop: Sequence[str]
    weight: str | None
    task: Task | None
    seed: int
    text: TextOptions | None
    warehouse: str | None = None

    def __post_init__(self) -> None:
        check_warehouse(self.warehouse, self.data, self.validation)

    def roles(self, columns: Sequence[str], table: str) -> tuple[str, str | None, list[str]]:
        """The label, the weight and the candidate features, as the table spells them."""
        label = find_column(self.label, columns, "the label", table)
        weight = self.weight and find_column(self.weight, columns, "the weight", table)
        dropped = {find_column(name, columns, "a column to drop", table) for name in self.drop}
        named = [find_column(name, columns, "a feature", table) for name in self.features or ()]
        if label in (weight, *named):
            raise DataError(f"Column {label!r} is the label, so it can't be a feature or a weight.")
        unused = {label, weight, *dropped}
        return (
            label,
            weight,
            [name for name in dict.fromkeys(named or columns) if name not in unused],
        )


@dataclass(frozen=True)
class Prepared:
    task: Task
    encoding: Encoding
    weight: str | None
    train: Rows
    validation: Rows
    validation_classes: int  # how many of the classes occur there
    has_missing: bool  # in a sample
    distinct: list[float]  # each feature's count of values; infinite where it has many
    example: pa.Table
    warnings: list[str]

    def describe(self) -> dict[str, Any]:
        features = self.encoding.features
        return {
            "source": self.train.table.name,
            "validation_source": self.validation.table.name,
            "task": self.task,
            "label": self.encoding.label.name,
            "classes": list(self.encoding.label.categories),
            "weight": self.weight,
            "rows": {"train": len(self.train), "validation": len(self.validation)},
            "features": [
                {"name": f.name, "kind": f.kind, "categories": len(f.categories)} for f in features
            ],
            "warnings": self.warnings,
        }

    def digests(self) -> dict[str, str | None]:
        train, validation = self.train.table, self.validation.table
        return {
            "data": digest(train),
            "validation data": None if validation is train else digest(validation),
        }


def prepare(spec: DataSpec, scratch: Path) -> Prepared:
    table = _with_rows(open_table(spec.data, scratch, spec.text, None, spec.warehouse))
    label_name, weight, candidates = spec.roles(table.schema.names, table.name)
    label, task = labels.infer_label(table, label_name, spec.task)
    if spec.validation is None:
        train, validation, classes = _split(table, label, weight, Holdout(spec.holdout, spec.seed))
    else:
        train, _ = _labelled(table, label, weight)
    sample = table.sample([*candidates, label_name], _SAMPLE_ROWS)
    chooser = FeatureChooser(train, sample, named=spec.features is not None)
    encoding = Encoding(chooser.choose(candidates), label, (spec.text and spec.text.missing) or ())
    if spec.validation is None:
        warnings = _warnings(table, len(train) + len(validation))
    else:
        other = _open_validation(spec, scratch, table, encoding)
        _require(other, [label_name, *filter(None, [weight])], table)
        validation, classes = _labelled(other, label, weight)
        warnings = _warnings(table, len(train)) + _warnings(other, len(validation))
    if not len(validation):
        raise DataError(
            f"No row of {validation.table.name} is left to validate on. Give more rows."
        )
    warnings += chooser.warnings
    if not encoding.features:
        raise DataError(" ".join([f"{table.name} has no column left to learn from.", *warnings]))
    if validation.table is not table:
        _check_alike(validation.table, encoding, table)
    matrix = encoding.matrix(sample)
    warnings += leak_warnings(encoding, matrix, label.encode(sample.column(label_name)))
    example = sample.select(encoding.names).take(list(range(min(_EXAMPLE_ROWS, len(sample)))))
    counts = (len(np.unique(column)) for column in matrix.T)
    distinct = [n if n < len(matrix) / 4 or len(matrix) == table.rows else np.inf for n in counts]
    has_missing = bool(np.isnan(matrix).any())
    return Prepared(
        task, encoding, weight, train, validation, classes, has_missing, distinct, example, warnings
    )


def _open_validation(spec: DataSpec, scratch: Path, train: Table, encoding: Encoding) -> Table:
    text, categories = as_in_training(spec.text, [*encoding.features, encoding.label])
    with_na = (field for field in categories if field.metadata)
    like = pa.schema({field.name: field for field in (*train.schema, *with_na)}.values())
    return _with_rows(open_table(spec.validation, scratch, text, like, spec.warehouse))


def _with_rows(table: Table) -> Table:
    if not table.rows:
        raise DataError(f"There are no rows in {table.name}.")
    return table


def _split(
    table: Table, label: Column, weight: str | None, holdout: Holdout
) -> tuple[Rows, Rows, int]:
    train, validation = [], []
    classes: set[int] = set()
    for block in labels.label_blocks(table, label, weight):
        strata = labels.strata(block, label)
        validation.append(holdout.pick(strata))
        train.append((strata >= 0) & ~validation[-1])
        classes.update(np.unique(strata[validation[-1]]))
    return Rows(table, np.concatenate(train)), Rows(table, np.concatenate(validation)), len(classes)


def _labelled(table: Table, label: Column, weight: str | None) -> tuple[Rows, int]:
    keep = []
    classes: set[int] = set()
    for block in labels.label_blocks(table, label, weight):
        strata = labels.strata(block, label)
        keep.append(strata >= 0)
        classes.update(np.unique(strata[keep[-1]]))
    return Rows(table, np.concatenate(keep)), len(classes)


def _warnings(table: Table, labelled: int) -> list[str]:
    missing = table.rows - labelled
    left_out = f"Left out of {table.name}: {counted(missing, 'row')} with no label."
    return [*table.warnings, left_out] if missing else list(table.warnings)


def _require(validation: Table, names: Sequence[str], train: Table) -> None:
    if missing := [name for name in names if name not in validation.schema.names]:
        raise DataError(
            f"The validation data ({validation.name}) lacks {missing[:20]}, which "
            f"{train.name} has. Add them there, or drop them."
        )


def _check_alike(validation: Table, encoding: Encoding, train: Table) -> None:
    _require(validation, encoding.names, train)
    try:
        encoding.matrix(validation.sample(encoding.names, _SAMPLE_ROWS))
    except ValueError as error:
        raise DataError(f"In {validation.name}: {error}") from None
