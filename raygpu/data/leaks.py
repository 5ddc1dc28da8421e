"""Finding a column that gives the label away."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from raygpu.data.encoding import Encoding, Floats

# The share of a constant's error that one column alone may leave before it is suspect.
_SUSPECT_BELOW = 0.03
_FEWEST_ROWS = 100
_ROWS_PER_BIN = 12
_MOST_BINS = 256


def leak_warnings(encoding: Encoding, matrix: Floats, labels: Floats) -> Iterator[str]:
    """Fits each column alone on half of a sample, and scores it on the other half."""
    matrix, labels = matrix[~np.isnan(labels)], labels[~np.isnan(labels)]
    if len(labels) < _FEWEST_ROWS:
        return
    error = _misses if encoding.label.categories else _squared_error
    fitted = np.random.default_rng(0).random(len(labels)) < 0.5
    constant = error(np.zeros(len(labels), np.int64), labels, fitted)
    # A handful of misses can all vanish by chance.
    if constant < (10 if encoding.label.categories else 1e-12):
        return
    for feature, values in zip(encoding.features, matrix.T, strict=True):
        bins = _bins(values, is_category=feature.kind == "category")
        if error(bins, labels, fitted) < _SUSPECT_BELOW * constant:
            yield (
                f"Column {feature.name!r} gives away the label: it predicts it almost perfectly "
                "on its own. If it isn't known at prediction time, leave it out with "
                f"drop=[{feature.name!r}] or --drop."
            )


def _bins(values: Floats, *, is_category: bool) -> NDArray[np.int64]:
    present = np.sort(values[~np.isnan(values)])
    edges = np.unique(present)
    count = max(1, min(_MOST_BINS, len(present) // _ROWS_PER_BIN))
    if len(edges) > count and not is_category:
        edges = np.unique(present[:: max(1, len(present) // count)])
    return np.where(np.isnan(values), 0, 1 + np.searchsorted(edges, values, side="right"))


def _misses(bins: NDArray[np.int64], labels: Floats, fitted: NDArray[np.bool_]) -> float:
    classes = labels.astype(np.int64)
    votes = np.zeros((bins.max() + 1, classes.max() + 1), np.int32)
    np.add.at(votes, (bins[fitted], classes[fitted]), 1)
    guesses = np.where(votes.any(axis=1), votes.argmax(axis=1), votes.sum(axis=0).argmax())
    return float((guesses[bins[~fitted]] != classes[~fitted]).sum())


def _squared_error(bins: NDArray[np.int64], labels: Floats, fitted: NDArray[np.bool_]) -> float:
    size = bins.max() + 1
    counts = np.bincount(bins[fitted], minlength=size)
    sums = np.bincount(bins[fitted], labels[fitted], minlength=size)
    means = np.where(counts > 0, sums / np.maximum(counts, 1), labels[fitted].mean())
    return float(((means[bins[~fitted]] - labels[~fitted]) ** 2).sum())
