"""Streaming a worker's rows into XGBoost's matrices. Imported only by workers."""

import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xgboost

from raygpu.data.encoding import Column, Floats
from raygpu.data.split import Rows
from raygpu.errors import DataError, InvalidOption
from raygpu.train.xgboost.assignment import Assignment

# XGBoost reads its input four times. A share up to this size is decoded only once.
CACHE_BYTES = 256 * 2**20
# In external memory a block becomes a page, and small pages train slowly.
_CELLS_PER_PAGE = 2**24

Block = dict[str, Floats]


@dataclass(frozen=True)
class Matrices:
    train: xgboost.DMatrix
    validation: xgboost.DMatrix


def load(assignment: Assignment, max_bin: int | None) -> Matrices:
    """A collective call. With no `max_bin`, the values are kept as they are."""
    shares = (assignment.train, assignment.validation)
    if max_bin is None:
        return Matrices(*(_unbinned(assignment, rows) for rows in shares))
    kind = xgboost.ExtMemQuantileDMatrix if assignment.external_memory else xgboost.QuantileDMatrix
    options: dict[str, Any] = {"max_bin": max_bin, "enable_categorical": True}
    train = kind(_Feed(assignment, assignment.train), **options)
    validation = kind(_Feed(assignment, assignment.validation), ref=train, **options)
    pa.default_memory_pool().release_unused()
    return Matrices(train, validation)


class _Feed(xgboost.DataIter):
    def __init__(self, assignment: Assignment, rows: Rows) -> None:
        self._assignment = assignment
        self._rows = rows
        self._to_device = _device_mover(assignment)
        size = len(rows) * len(assignment.encoding.features) * 4
        self._should_cache = size <= CACHE_BYTES and not assignment.external_memory
        self._cache: list[Block] | None = None
        self._blocks: Iterator[Block] | None = None
        on_gpu = assignment.device == "cuda"
        super().__init__(cache_prefix=_cache_prefix(assignment), on_host=on_gpu)

    def reset(self) -> None:
        self._blocks = None

    def next(self, input_data: Callable[..., None]) -> bool:
        if self._should_cache and self._cache is None:
            self._cache = list(_blocks(self._assignment, self._rows))
        if self._blocks is None:
            self._blocks = iter(self._cache or _blocks(self._assignment, self._rows))
        if (block := next(self._blocks, None)) is None:
            return False
        arrays = {name: self._to_device(array) for name, array in block.items()}
        input_data(**arrays, feature_types=_feature_types(self._assignment))
        return True


def _blocks(assignment: Assignment, rows: Rows) -> Iterator[Block]:
    encoding, weight = assignment.encoding, assignment.weight
    columns = [*encoding.names, encoding.label.name, *filter(None, [weight])]
    size = max(1, _CELLS_PER_PAGE // len(columns)) if assignment.external_memory else None
    for table in rows.blocks(columns, size):
        try:
            block = {
                "data": encoding.matrix(table),
                "label": encoding.label.encode(table.column(encoding.label.name)),
            }
        except ValueError as error:
            raise DataError(f"In {rows.table.name}: {error}") from None
        if weight:
            block["weight"] = Column(weight, "number").encode(table.column(weight))
        yield block


def _unbinned(assignment: Assignment, rows: Rows) -> xgboost.DMatrix:
    blocks = list(_blocks(assignment, rows))
    whole: dict[str, Any] = {name: np.concatenate([b[name] for b in blocks]) for name in blocks[0]}
    return xgboost.DMatrix(
        **whole, feature_types=_feature_types(assignment), enable_categorical=True
    )


def _feature_types(assignment: Assignment) -> list[str]:
    return ["c" if feature.kind == "category" else "q" for feature in assignment.encoding.features]


def _device_mover(assignment: Assignment) -> Callable[[Floats], Any]:
    """XGBoost bins data where it lies, so with CuPy that work moves to the GPU too."""
    if assignment.device == "cuda" and importlib.util.find_spec("cupy"):
        import cupy

        return cupy.asarray  # type: ignore[no-any-return]
    if assignment.device == "cuda" and assignment.external_memory:
        raise InvalidOption("External memory on a GPU needs CuPy. Install it, or use more GPUs.")
    return lambda array: array


def _cache_prefix(assignment: Assignment) -> str | None:
    if not assignment.external_memory:
        return None
    Path(assignment.scratch).mkdir(parents=True, exist_ok=True)
    return str(Path(tempfile.mkdtemp(dir=assignment.scratch)) / "pages")
