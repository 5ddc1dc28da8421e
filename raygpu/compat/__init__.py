"""Importing this makes `serverless_gpu` importable, unless the real package is installed."""

import importlib.util
import sys
from pathlib import Path

# On the import path, which workers take from their caller.
if importlib.util.find_spec("serverless_gpu") is None:
    sys.path.append(str(Path(__file__).with_name("packages")))
