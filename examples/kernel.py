"""
Curved structure: kernel PCA
============================

Separate two rings, which no straight line can.

The data is simulated: 200,000 points on two noisy circles.

Install streampca with its ``plot`` extra.
"""

# %%
# Fit with landmarks
# ------------------
# Kernel PCA works on how alike each pair of samples is. ``gamma`` sets how fast likeness falls with
# distance. The matrix of all pairs would take 320 GB here, so each point is compared with at most 200
# *landmarks*, a few points that stand in for all the others. If they miss much of the variance, ask for more.

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import streampca as sp

random = np.random.default_rng(0)
outer = random.random(200_000) < 0.5
angles, radii = random.uniform(0, 2 * np.pi, len(outer)), random.normal(1 + 2 * outer, 0.1)
points = np.column_stack([radii * np.cos(angles), radii * np.sin(angles)])

model = sp.KernelPCA(3, gamma=0.5, n_landmarks=200).fit(points)
print(f"{model.report_.landmarks} landmarks miss {model.report_.approximation_error:.1e} of the variance.")

# %%
# Compare with PCA
# ----------------
# Colour some of the points by their score on the first mode of each model.

shown = points[:3000]
figure, axes = plt.subplots(1, 2, figsize=(8, 4), layout="constrained")
for ax, (name, fitted) in zip(axes, {"PCA": sp.PCA(2).fit(points), "Kernel PCA": model}.items(), strict=True):
    first = fitted.transform(shown)[:, 0]
    ax.scatter(*shown.T, c=first, s=4, cmap="coolwarm")
    ax.set(title=name, aspect="equal")
    right = np.mean((first > 0) == outer[: len(shown)])
    print(f"{name}: the sign of the first score tells the ring of {max(right, 1 - right):.0%} of the points.")

output = Path("kernel-output")
output.mkdir(exist_ok=True)
figure.savefig(output / "rings.png")

# %%
# PCA's score changes along a straight line, across both rings. The kernel's has one sign on each ring.
