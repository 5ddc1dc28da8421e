"""A seeded table of uniform floats, with a binary label that can be learnt."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

LABEL = "target"
_ROWS_PER_FILE = 125_000


def write_table(folder: Path, rows: int, columns: int = 100) -> tuple[Path, Path]:
    """Returns the training folder, and the validation one that holds the last quarter."""
    parts = {folder / "0-train": rows - rows // 4, folder / "1-validation": rows // 4}
    for part, (path, count) in enumerate(parts.items()):
        path.mkdir(parents=True)
        for number, start in enumerate(range(0, count, _ROWS_PER_FILE)):
            block = _block(min(_ROWS_PER_FILE, count - start), columns, [part, number])
            pq.write_table(block, path / f"{number:05}.parquet", use_dictionary=False)
    train, validation = parts
    return train, validation


def _block(rows: int, columns: int, seed: list[int]) -> pa.Table:
    random = np.random.default_rng(seed)
    values = random.random((columns, rows), dtype=np.float32)
    x = values[:8] - 0.5
    # Every term has an effect of its own. One that trees find only by luck makes losses jump.
    logit = 3 * x[0] - 2 * x[1] + 4 * (x[2] + 0.4) * (x[3] + 0.4) + np.sin(6 * x[4]) - 0.6
    logit += 4 * x[5] * (np.abs(x[6]) + 0.2) + 6 * x[7] ** 2 - 0.5
    label = (random.random(rows) < 1 / (1 + np.exp(-logit))).astype(np.int32)
    return pa.table({**{f"r_{i}": column for i, column in enumerate(values)}, LABEL: label})
