"""
A stream that changes
=====================

Learn from one batch at a time, and see why a model may need to forget.

The data is simulated: 30 sensors follow one pattern for 70 days, and then another.

Install streampca with its ``plot`` extra.
"""

# %%
# Three kinds of memory
# ---------------------
# By default a model remembers everything, and equals one fit of all its batches. With ``half_life``, old
# samples fade. With ``window``, they are dropped. ``"5D"`` is five days, by the times of the rows.

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import streampca as sp

models = {
    "remembers": sp.PCA(2),
    'half_life="5D"': sp.PCA(2, half_life="5D"),
    'window="14D"': sp.PCA(2, window="14D"),
}

# %%
# Feed them a day at a time
# -------------------------
# ``partial_fit`` adds a batch, and the results can be read at any time. Each day we measure how well the
# first mode matches the pattern in force: 1 is a perfect match, and 0 is none.

random = np.random.default_rng(0)
before, after = np.linalg.qr(random.normal(size=(30, 2)))[0].T
sensors = [f"sensor {number}" for number in range(30)]

agreement = {}
for day in range(160):
    pattern = before if day < 70 else after
    values = np.outer(3 * random.normal(size=24), pattern) + 0.5 * random.normal(size=(24, 30))
    hours = pd.date_range("2024-01-01", periods=24, freq="h") + pd.Timedelta(days=day)
    for model in models.values():
        model.partial_fit(pd.DataFrame(values, hours, sensors))
    agreement[day] = {name: abs(model.components_[0] @ pattern) for name, model in models.items()}

agreement = pd.DataFrame(agreement).T
for name, matches in (agreement.loc[70:] > 0.9).items():
    print(f"{name}: finds the new pattern after {matches.idxmax() - 70} days")

output = Path("stream-output")
output.mkdir(exist_ok=True)
figure, ax = plt.subplots(figsize=(8, 3), layout="constrained")
agreement.plot(ax=ax, xlabel="day", ylabel="match of mode 1")
figure.savefig(output / "agreement.png")

# %%
# The first mode changes over once the new pattern outweighs the old. That takes about one half-life, or half
# a window. The model that remembers needs as long as the old pattern lasted. The price of a short memory is
# a noisier estimate, as it rests on fewer samples.
