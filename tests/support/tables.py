import numpy as np
import pandas as pd

CITIES = ["Zürich", "東京", "São Paulo", "Oslo", "Kraków"]


def customers(rows=2000, seed=0):
    """Text, gaps and awkward names, with a label of each kind that can be learnt."""
    random = np.random.default_rng(seed)
    city, age = random.integers(0, len(CITIES), rows), random.integers(18, 80, rows)
    spend = random.normal(size=rows)
    signal = np.array([2, -2, 1, -1, 0])[city] + (age - 50) / 20 + spend + random.normal(size=rows)
    return pd.DataFrame(
        {
            "city": np.where(random.random(rows) < 0.05, None, np.array(CITIES)[city]),
            "age[<80]": age,
            "spend": np.where(random.random(rows) < 0.1, np.nan, spend),
            "noise": random.random(rows),
            "churn": np.where(signal > 0.5, "yes", "no"),
            "tier": np.array(["low", "mid", "top"])[np.digitize(signal, [-1, 1])],
            "value": signal,
        }
    )


def with_label(frame, label):
    return frame.drop(columns=list({"churn", "tier", "value"} - {label}), errors="ignore")
