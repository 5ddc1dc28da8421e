"""Time and peak memory of `raygpu train`, 25 rounds on 100 columns, as the rows grow."""

import argparse
import tempfile
from pathlib import Path

from measuring import RAYGPU, measure
from synthetic import LABEL, write_table

from raygpu.console import format_table


def main(sizes: list[int]) -> None:
    table, runs = [], []
    for rows in sizes:
        with tempfile.TemporaryDirectory() as folder:
            write_table(Path(folder), rows)
            options = ["--label", LABEL, "--metric", "logloss", "--rounds", 25, "--json"]
            run = measure([*RAYGPU, "train", folder, *options])
        runs.append(run)
        growth = rows / sizes[0], run.seconds / runs[0].seconds, run.peak_bytes / runs[0].peak_bytes
        loss = run.json()["best"]["metrics"]["logloss"]
        measured = f"{rows:,}", f"{run.seconds:.1f}", f"{run.peak_bytes / 1e9:.2f}", f"{loss:.5f}"
        table.append([*measured, *(f"{factor:.1f}" for factor in growth)])
    header = ["rows", "seconds", "peak GB", "logloss", "x rows", "x time", "x memory"]
    print(format_table(header, table))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="*", default=[300_000, 1_000_000, 3_000_000])
    main(parser.parse_args().sizes)
