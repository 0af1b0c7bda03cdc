# Each target makes its own virtual environment, and remakes it when pyproject.toml changes.
PYTHON ?= python3
ARGS ?=
# Tests and benchmarks start many interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test quick lint docs demo benchmark

# Idle BLAS threads spin for a while, and would take the core of the other test process.
test quick: export OPENBLAS_THREAD_TIMEOUT = 12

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

# From scratch, so that every tutorial runs and every warning shows.
# ARGS="-D plot_gallery=0" skips the tutorials.
docs: .venv-dev/installed
	rm -rf build/site build/doctrees docs/api docs/tutorials
	.venv-dev/bin/sphinx-build --fail-on-warning --quiet --doctree-dir build/doctrees $(ARGS) docs build/site
	@echo "Open build/site/index.html"

demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py

benchmark: .venv-benchmark/installed
	.venv-benchmark/bin/python -m benchmarks $(ARGS)

.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --disable-pip-version-check --editable ".[$*]"
	touch $@
