"""A cold launch of a function that does nothing, beside a bare Ray script with one actor."""

import argparse
import sys
from statistics import median

from measuring import measure

from raygpu.console import format_table

BARE = """
import ray
ray.init({})
@ray.remote
class Actor:
    def call(self): return 1
assert ray.get(Actor.remote().call.remote()) == 1
ray.shutdown()
"""
OURS = """
from raygpu import ray_launch
@ray_launch(gpus=1, simulate=True, track={})
def call(): return 1
assert call.distributed() == 1
"""
SCRIPTS = {
    "bare ray.init()": BARE.format(""),
    "bare, include_dashboard=False": BARE.format("include_dashboard=False"),
    "raygpu, track=False": OURS.format(False),
    "raygpu, tracked, new store": OURS.format(True),
}


def main(repeats: int) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in SCRIPTS}
    for _ in range(repeats):
        for name, source in SCRIPTS.items():
            seconds[name].append(measure([sys.executable, "-c", source], memory=False).seconds)
    bare, lean, *_ = map(median, seconds.values())
    rows = [
        [name, f"{median(s):.1f}", f"{min(s):.1f}-{max(s):.1f}"]
        + [f"{median(s) / base:.2f}" for base in (bare, lean)]
        for name, s in seconds.items()
    ]
    print(format_table(["", "seconds", "range", "x bare", "x no dashboard"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    main(parser.parse_args().repeats)
