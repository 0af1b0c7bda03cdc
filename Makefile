# Each target makes its own virtual environment, and remakes it when pyproject.toml changes.
PYTHON ?= python3
ARGS ?=
# Tests and benchmarks start many interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test quick lint demo benchmark

test: .venv-dev/installed
	.venv-dev/bin/python -m pytest -n 2 $(ARGS)

quick: .venv-dev/installed
	.venv-dev/bin/python -m pytest -n 2 -m "not external and not slow" $(ARGS)

lint: .venv-dev/installed
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports
	.venv-dev/bin/numpydoc lint $$(find streampca -name '*.py')

demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py
	.venv-demo/bin/streampca plot demo-output/model.nc -o demo-output/summary.png --overwrite \
		"$$(.venv-demo/bin/python -c 'import iris_sample_data as data; print(data.path)')/ostia_monthly.nc"

benchmark: .venv-benchmark/installed
	.venv-benchmark/bin/python -m benchmarks $(ARGS)

.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
