"""Trainers. They work inside `ray_launch`, or in any Ray driver."""

from raygpu.train.results import Result, Trial
from raygpu.train.xgboost.trainer import XGBoost

__all__ = ["Result", "Trial", "XGBoost"]
