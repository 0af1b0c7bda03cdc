"""Find which of twelve sensors move together, from batches that are each seen once."""

import numpy as np
import pandas as pd

import streampca as sp

random = np.random.default_rng(0)
machines = {"boiler": 4, "pump": 3, "fan": 2}
columns = [f"{name}_{number}" for name, count in machines.items() for number in range(count)]
columns += ["door", "humidity", "light"]


def batch(rows):
    """Each machine's sensors follow its load. The last three follow nothing."""
    loads = random.normal(size=(rows, len(machines))).repeat(list(machines.values()), axis=1)
    readings = np.pad(loads, ((0, 0), (0, 3))) + random.normal(0, 0.4, (rows, len(columns)))
    return pd.DataFrame(readings, columns=columns)


model = sp.SparsePCA(3, penalty=0.3, standardize=True)
for _ in range(20):
    model.partial_fit(batch(500))

print(model.components().to_pandas().T.round(2).replace(0, "").to_string())
print(f"\nAdjusted variance: {model.explained_variance_ratio_.sum():.1%}")
