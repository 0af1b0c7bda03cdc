"""Separate two rings, which no straight line can, without forming their 320 GB kernel matrix."""

import numpy as np

import streampca as sp

random = np.random.default_rng(0)
outer = random.random(200_000) < 0.5
angles, radii = random.uniform(0, 2 * np.pi, len(outer)), random.normal(1 + 2 * outer, 0.1)
points = np.column_stack([radii * np.cos(angles), radii * np.sin(angles)])

model = sp.KernelPCA(3, gamma=0.5, n_landmarks=200).fit(points)
print(model.spectrum().to_dataframe().to_string())
print(f"\n{model.report_.landmarks} landmarks miss {model.report_.approximation_error:.1e} of the variance.")

for name, scores in [("PCA", sp.PCA(2).fit_transform(points)), ("Kernel PCA", model.transform(points))]:
    agreement = ((scores > 0) == outer[:, None]).mean(axis=0)
    print(f"{name}: the sign of its best mode tells the ring of {0.5 + np.abs(agreement - 0.5).max():.1%}.")
