"""
Monitoring: find a drifting sensor
==================================

Learn how 40 sensors normally move together, raise an alarm when they stop, and name the one at fault.

The data is simulated: three hidden causes drive all the sensors, and each adds noise of its own.

Install streampca with its ``plot`` extra.
"""

# %%
# Learn what is normal
# --------------------
# Fit a period of normal operation. ``"parallel"`` keeps the modes that stand out from noise. Then
# ``calibrate`` sets the alarm limits from a second normal period, so that they need not assume Gaussian,
# independent readings.

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import streampca as sp

output = Path("monitor-output")
output.mkdir(exist_ok=True)
random = np.random.default_rng(0)
response = random.normal(size=(3, 40))


def readings(start, hours):
    values = random.normal(size=(hours, 3)) @ response + 0.3 * random.normal(size=(hours, 40))
    times = pd.date_range(start, periods=hours, freq="h", name="time")
    return pd.DataFrame(values, times, [f"sensor {number}" for number in range(40)])


plant = sp.PCA("parallel").fit(readings("2022-01-01", 5000)).calibrate(readings("2023-01-01", 12000))
print(f"Parallel analysis keeps {plant.n_components_} modes.")

# %%
# Watch a new week
# ----------------
# Sensor 17 starts to drift on 6 September. ``alpha`` is the share of normal hours that may pass each limit.

week = readings("2024-09-01", 168)
week.loc["2024-09-06":, "sensor 17"] += np.linspace(0, 4, 48)

result = plant.monitor(week, alpha=0.001, contributions=True)
print(f"{int(result['alarm'].sum())} of the 168 hours raise an alarm.")
sp.plot.control_chart(result).savefig(output / "chart.png")

# %%
# **T²** is high when the sensors move together as usual, but too far. **Q** is high when they stop moving
# together. Here T² stays calm while Q climbs, which points to a broken sensor and not to an extreme load.
# The lone alarm on 3 September is false. At this ``alpha``, expect one in about three weeks.
#
# Name the sensor
# ---------------
# Q is a sum with a part for each sensor. Average those parts over the ten hours of highest Q.
# Some sensor always comes first, so this means something only in a week with alarms.

worst = result.sortby("q").tail(time=10)
blame = worst["q_contribution"].mean("time").to_series().nlargest(8)
print(f"The largest part of Q comes from {blame.idxmax()}.")

figure, ax = plt.subplots(figsize=(6, 3), layout="constrained")
ax.barh(blame.index[::-1], blame[::-1])
ax.set_xlabel("Mean contribution to Q")
figure.savefig(output / "contributions.png")
