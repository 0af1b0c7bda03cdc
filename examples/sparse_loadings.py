"""
Modes that you can name: sparse PCA
===================================

Find which of twelve sensors move together, with modes that each use only a few of them.

The data is simulated: nine sensors follow the loads of three machines, and three follow nothing.

Install streampca with its ``plot`` extra.
"""

# %%
# Fit with a penalty
# ------------------
# An ordinary mode gives every feature some weight. ``SparsePCA`` sets the small weights to exactly zero, and
# a larger ``penalty`` sets more of them. Like ``PCA``, it can learn from batches that are each seen once.

from pathlib import Path

import numpy as np
import pandas as pd

import streampca as sp

random = np.random.default_rng(0)
machines = {"boiler": 4, "pump": 3, "fan": 2}
columns = [f"{name}_{number}" for name, count in machines.items() for number in range(count)]
columns += ["door", "humidity", "light"]


def batch(rows):
    loads = random.normal(size=(rows, len(machines))).repeat(list(machines.values()), axis=1)
    readings = np.pad(loads, ((0, 0), (0, 3))) + random.normal(0, 0.4, (rows, len(columns)))
    return pd.DataFrame(readings, columns=columns)


model = sp.SparsePCA(3, penalty=0.3, standardize=True)
for _ in range(20):
    model.partial_fit(batch(500))

# %%
# Read the modes
# --------------

print(model.components().to_pandas().T.round(2).replace(0, "").to_string())
print(f"\nAdjusted variance: {model.explained_variance_ratio_.sum():.1%}")

output = Path("sparse_loadings-output")
output.mkdir(exist_ok=True)
sp.plot.components(model).savefig(output / "modes.png")

# %%
# Each mode is one machine, and the three unrelated sensors are in none. Sparse modes can overlap in what they
# explain, so the *adjusted* variance counts any shared part once. If it falls far below the share that
# ``PCA`` explains with as many modes, lower the penalty.
