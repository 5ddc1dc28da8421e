"""The floor: XGBoost in one process, on one streamed QuantileDMatrix.

python floor.py TRAIN VALIDATION TRIALS_JSON
"""

import json
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import xgboost
from synthetic import LABEL


class Files(xgboost.DataIter):
    def __init__(self, folder: str) -> None:
        super().__init__()
        self._paths = sorted(Path(folder).glob("*.parquet"))
        self.reset()

    def reset(self) -> None:
        self._left = iter(self._paths)

    def next(self, input_data) -> bool:
        if (path := next(self._left, None)) is None:
            return False
        table = pq.read_table(path)
        features = np.array([column.to_numpy() for column in table.drop_columns(LABEL).columns])
        input_data(data=features.T, label=table[LABEL].to_numpy())
        return True


def main(train_folder: str, validation_folder: str, trials: str) -> None:
    train = xgboost.QuantileDMatrix(Files(train_folder))
    validation = xgboost.QuantileDMatrix(Files(validation_folder), ref=train)
    losses = []
    for params in json.loads(trials):
        rounds, scores = params.pop("rounds"), {}
        xgboost.train(
            {"objective": "binary:logistic", **params},
            train,
            rounds,
            evals=[(validation, "validation")],
            evals_result=scores,
            verbose_eval=False,
        )
        losses.append(scores["validation"]["logloss"][-1])
    print(json.dumps({"loss": min(losses)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
