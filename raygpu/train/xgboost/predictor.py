"""A saved model: raw rows in, original labels and probabilities out.

This file is copied into each MLflow model beside data/encoding.py, and imports nothing else of
raygpu, so that the model loads where raygpu is not installed.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ...data.encoding import Encoding, from_pandas, require_columns

BOOSTER_FILE = "model.ubj"
ENCODING_FILE = "encoding.json"


class Predictor:
    def __init__(self, booster: bytes, encoding: Encoding) -> None:
        import xgboost

        self.booster = xgboost.Booster(model_file=bytearray(booster))
        self.encoding = encoding
        learner = json.loads(self.booster.save_config())["learner"]
        self._is_linear = learner["learner_train_param"]["booster"] == "gblinear"

    def predict(self, model_input: Any, params: Any = None) -> pd.DataFrame:
        """MLflow calls this with these names."""
        rows = model_input if isinstance(model_input, pa.Table) else pd.DataFrame(model_input)
        index = None if isinstance(rows, pa.Table) else rows.index
        scores = self._scores(self.encoding.matrix(self._as_arrow(rows))).astype(np.float64)
        classes = list(self.encoding.label.categories)
        if not classes:
            return pd.DataFrame({"prediction": scores.ravel()}, index=index)
        if scores.ndim == 1:
            chances = np.column_stack([1 - scores, scores]).reshape(len(rows), len(classes))
        else:
            chances = scores / scores.sum(axis=1, keepdims=True)  # XGBoost's sum is 1 in 32 bits
        columns = {f"probability_{name}": chances[:, i] for i, name in enumerate(classes)}
        labels = np.array(classes)[chances.argmax(axis=1)]
        return pd.DataFrame({"prediction": labels, **columns}, index=index)

    def _scores(self, matrix: Any) -> Any:
        import xgboost

        if not len(matrix):
            return np.empty(0, np.float32)
        # Training put a value beyond its bins in the nearest one, and so must prediction.
        if limits := self.booster.attr("feature_limits"):
            matrix = np.clip(matrix, *np.array(json.loads(limits), np.float32))
        if self._is_linear:
            return self.booster.predict(xgboost.DMatrix(matrix))
        return self.booster.inplace_predict(matrix)

    def _as_arrow(self, rows: Any) -> pa.Table:
        if isinstance(rows, pa.Table):
            return rows
        by_name = {str(name): name for name in rows.columns}
        require_columns(self.encoding.names, list(by_name))
        return pa.table({name: from_pandas(rows[by_name[name]]) for name in self.encoding.names})


def _load_pyfunc(path: str) -> Predictor:
    """MLflow's way in."""
    encoding = Encoding.from_json(json.loads((Path(path) / ENCODING_FILE).read_bytes()))
    return Predictor((Path(path) / BOOSTER_FILE).read_bytes(), encoding)
