"""`raygpu generate` beside dbldatagen on local Spark, and reading Parquet beside pyarrow alone."""

import argparse
import logging
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import pyarrow.parquet as pq
from measuring import RAYGPU, measure, script

from raygpu import data, ray_launch
from raygpu.console import format_table


def compare_generating(rows: int, columns: int, repeats: int) -> None:
    seconds: dict[str, list[float]] = {}
    for _ in range(repeats):
        ours = measure([*RAYGPU, "generate", "t", "--rows", rows, "--columns", columns])
        spark = measure(script("spark_generate.py", "t", rows, columns), memory=False)
        with tempfile.TemporaryDirectory() as folder:
            call = timed(lambda: data.generate(folder, rows=rows, columns=columns))
        for name, value in {
            "raygpu generate": ours.seconds,
            "dbldatagen script": spark.seconds,
            "data.generate()": call,
            "dbldatagen, Spark running": spark.json()["seconds"],
        }.items():
            seconds.setdefault(name, []).append(value)
    command, whole, call, warm = report(seconds)
    print(f"dbldatagen / raygpu, whole commands: {whole / command:.1f} (at least 5)")
    print(f"dbldatagen / raygpu, once started:   {warm / call:.1f}")
    print(f"raygpu generate's peak memory: {ours.peak_bytes / 1e9:.2f} GB\n")


def compare_reading(folder: Path, repeats: int) -> None:
    readers = {"data.read_arrow": data.read_arrow, "pyarrow read_table": pq.read_table}
    ours, plain = report(in_turn(readers, folder, repeats))
    print(f"raygpu / pyarrow: {ours / plain:.2f} (at most 1.3)\n")
    ours, stock = report(read_datasets.distributed(folder, repeats))
    print(f"raygpu / Ray Data: {ours / stock:.2f}, and / pyarrow: {ours / plain:.2f}")


@ray_launch(gpus=0, track=False)
def read_datasets(folder: Path, repeats: int) -> dict[str, list[float]]:
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.ERROR)
    readers = {
        "data.read, materialized": lambda path: data.read(path).materialize(),
        "ray.data.read_parquet, materialized": lambda p: ray.data.read_parquet(
            str(p)
        ).materialize(),
    }
    return in_turn(readers, folder, repeats)


def in_turn(readers: dict[str, Callable], folder: Path, repeats: int) -> dict[str, list[float]]:
    """The first turn pays for imports and for starting workers, and is left out."""
    seconds: dict[str, list[float]] = {name: [] for name in readers}
    for _ in range(repeats + 1):
        for name, reader in readers.items():
            seconds[name].append(timed(reader, folder))
    return {name: times[1:] for name, times in seconds.items()}


def timed(work: Callable, *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def report(seconds: dict[str, list[float]]) -> list[float]:
    rows = [[n, f"{median(s):.2f}", f"{min(s):.2f}-{max(s):.2f}"] for n, s in seconds.items()]
    print(format_table(["", "seconds", "range"], rows))
    sys.stdout.flush()
    return list(map(median, seconds.values()))


def main(rows: int, columns: int, repeats: int) -> None:
    compare_generating(rows, columns, repeats)
    with tempfile.TemporaryDirectory() as folder:
        data.generate(folder, rows=rows, columns=columns)
        compare_reading(Path(folder), 2 * repeats + 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--columns", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    main(**vars(parser.parse_args()))
