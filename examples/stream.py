"""Follow 30 sensors through a change of regime, with one model that remembers and two that forget."""

import numpy as np
import pandas as pd

import streampca as sp

rng = np.random.default_rng(0)
before, after = np.linalg.qr(rng.normal(size=(30, 2)))[0].T
sensors = [f"sensor {number}" for number in range(30)]
models = {
    "remembers": sp.PCA(2),
    "half_life=5D": sp.PCA(2, half_life="5D"),
    "window=14D": sp.PCA(2, window="14D"),
}

agreement = {}
for number, day in enumerate(pd.date_range("2024-01-01", periods=120)):
    pattern = before if number < 70 else after
    values = np.outer(3 * rng.normal(size=24), pattern) + 0.5 * rng.normal(size=(24, 30))
    batch = pd.DataFrame(values, pd.date_range(day, periods=24, freq="h"), sensors)
    for model in models.values():
        model.partial_fit(batch)
    if number % 7 == 6:
        agreement[day.date()] = {name: abs(model.components_[0] @ pattern) for name, model in models.items()}

print("How well the leading mode matches the pattern in force, which changes on 2024-03-11:")
print(pd.DataFrame(agreement).T.round(2))
