"""Watch 40 sensors that three hidden causes drive, and find the one that begins to drift."""

import numpy as np
import pandas as pd

import streampca as sp

rng = np.random.default_rng(0)
response = rng.normal(size=(3, 40))


def readings(start: str, hours: int) -> pd.DataFrame:
    values = rng.normal(size=(hours, 3)) @ response + 0.3 * rng.normal(size=(hours, 40))
    times = pd.date_range(start, periods=hours, freq="h", name="time")
    return pd.DataFrame(values, times, [f"sensor {number}" for number in range(40)])


pca = sp.PCA("parallel").fit(readings("2024-01-01", 5000))
print(f"Parallel analysis keeps {pca.n_components_} modes:")
print(pca.uncertainty("anderson").to_dataframe().round(2))

week = readings("2024-09-01", 168)
week.loc["2024-09-06":, "sensor 17"] += np.linspace(0, 4, 48)
result = pca.monitor(week, alpha=0.001, contributions=True)
alarms = result.isel(time=result["alarm"])
print(f"\n{alarms.sizes['time']} alarms, from {alarms.indexes['time'][0]}.")
print(f"The largest part of Q comes from {alarms['q_contribution'].sum('time').idxmax().item()}.")
