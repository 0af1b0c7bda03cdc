"""Find El Niño in four and a half years of observed tropical sea-surface temperature.

The data is the Met Office's OSTIA analysis, from the package iris-sample-data.
"""

from pathlib import Path

import streampca as sp
from streampca.errors import require

iris_sample_data = require("iris_sample_data", "demo")
source = Path(iris_sample_data.path, "ostia_monthly.nc")
output = Path("demo-output")
output.mkdir(exist_ok=True)

# Land is masked, the seasonal cycle removed, and each cell weighted by its area.
pca = sp.PCA(3, climatology="month", weights="coslat").fit(source)
print(pca.spectrum().to_dataframe().head(3).to_string())

pca.save(output / "model.nc")
pca.transform(source, out=output / "scores.csv", overwrite=True)

index = pca.transform(source).sel(mode=1, drop=True).to_series()
print(f"\nThe first mode is highest in {index.idxmax():%B %Y} and lowest in {index.idxmin():%B %Y}.")
print(f"The model and its scores are in {output}/.")
