"""Opening the rows to predict, with text files typed as the model's training had them."""

import contextlib
from dataclasses import replace

import pyarrow as pa

from raygpu.data.reading import opened
from raygpu.data.sources import Source
from raygpu.data.table import Table
from raygpu.data.text import TextOptions
from raygpu.data.text.columns import as_in_training, text_field
from raygpu.inference.model import Model
from raygpu.inference.scorers.xgboost import encoding_of


def opened_for(
    model: Model, source: Source, text: TextOptions | None, warehouse: str | None
) -> contextlib.AbstractContextManager[Table]:
    """By its own values, a file with only the codes 10 and 11 would hold numbers."""
    text = text or TextOptions()
    if model.kind != "xgboost":
        names = (e.name for e in model.signature.inputs if e.name and e.type in ("string", "str"))
        return opened(source, text, warehouse, pa.schema(text_field(name, ()) for name in names))
    encoding = encoding_of(model)
    text = replace(text, missing=encoding.missing if text.missing is None else text.missing)
    text, like = as_in_training(text, encoding.features)
    return opened(source, text, warehouse, like)
