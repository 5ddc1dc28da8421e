"""How commands print their results."""

import contextlib
import json
import math
import os
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

AsJson = Annotated[
    bool, typer.Option("--json", help="Print one JSON document, and all else to standard error.")
]


def report(as_json: bool, document: object, text: str) -> None:
    print(json.dumps(_finite(document), indent=2) if as_json else text)


@contextlib.contextmanager
def stdout_reserved(is_reserved: bool) -> Iterator[None]:
    """Send all that is printed in the block to standard error, subprocesses included."""
    if not is_reserved:
        yield
        return
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
