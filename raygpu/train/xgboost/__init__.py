"""Distributed XGBoost on resident workers. Only the workers import XGBoost."""
