"""The far end of `Host.ask`."""

import json
import socket
import sys
from collections.abc import Callable
from typing import Any

from raygpu.errors import RayGPUError


def serve(*operations: Callable[..., Any]) -> None:
    operation = {each.__name__: each for each in operations}[sys.argv[1]]
    try:
        answer = {"value": operation(**json.load(sys.stdin))}
    except (RayGPUError, OSError) as error:
        answer = {"error": type(error).__name__, "message": str(error)}
    print(f"::raygpu-answer::{json.dumps(answer)}", flush=True)


def address_towards(address: str) -> str:
    """This machine's address on its route to another. Nothing is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return str(probe.getsockname()[0])
