"""Hide a third of a sea-surface temperature record, and fill it in again.

The data is the Met Office's OSTIA analysis, from the package iris-sample-data.
"""

from pathlib import Path

import numpy as np

import streampca as sp
from streampca.errors import require

iris_sample_data = require("iris_sample_data", "demo")
truth = sp.open(Path(iris_sample_data.path, "ostia_monthly.nc"))["surface_temperature"].compute()
cloudy = truth.where(np.random.default_rng(0).random(truth.shape) > 1 / 3)

model = sp.ProbabilisticPCA(10).fit(cloudy)
filled, deviation = model.impute(cloudy, return_std=True)
print(model)

hidden = truth.where(cloudy.isnull())
for name, guess in {"each cell's mean": cloudy.mean("time"), "the model": filled}.items():
    print(f"RMS error of {name}: {np.sqrt(((guess - hidden) ** 2).mean()).item():.2f} K")
covered = (abs(filled - hidden) < 1.96 * deviation).sum() / hidden.count()
print(f"{covered.item():.1%} of the hidden values lie in their 95% intervals.")
