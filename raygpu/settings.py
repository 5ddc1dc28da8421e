"""Every environment variable that raygpu reads or sets for itself."""

import os
from pathlib import Path

from raygpu.errors import InvalidOption

VERSION = "0.1.0"

# Set by users.
HOME = "RAYGPU_HOME"
CLUSTER = "RAYGPU_CLUSTER"
SIMULATE = "RAYGPU_SIMULATE"

# Set by raygpu, for the processes of a run.
RUN_ID = "RAYGPU_RUN_ID"
DEVICE = "RAYGPU_DEVICE"
SCRATCH = "RAYGPU_SCRATCH"
TRACK = "RAYGPU_TRACK"
CLUSTER_MARK = "RAYGPU_CLUSTER_MARK"

_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")


def home() -> Path:
    """The folder that holds all of raygpu's state."""
    return Path(os.environ.get(HOME) or "~/.raygpu").expanduser().absolute()


def default_cluster() -> str | None:
    return os.environ.get(CLUSTER) or None


def simulate_by_default() -> bool:
    return _flag(SIMULATE, default=False)


def tracking_enabled() -> bool:
    """False inside a launch that has `track=False`."""
    return _flag(TRACK, default=True)


def run_id() -> str | None:
    """The id of the run that this process belongs to, if any."""
    return os.environ.get(RUN_ID)


def scratch() -> str | None:
    """A folder that is removed when the run ends, however it ends. None outside a launch."""
    return os.environ.get(SCRATCH)


def _flag(name: str, *, default: bool) -> bool:
    text = os.environ.get(name, "").strip().lower()
    if not text:
        return default
    if text not in _TRUE + _FALSE:
        raise InvalidOption(f"{name} is {os.environ[name]!r}. Set it to 1 or 0.")
    return text in _TRUE
