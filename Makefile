PYTHON ?= python3
TORCH := torch==2.13.0
CONDA := micromamba create --yes --quiet --override-channels --channel conda-forge
# Lightning 2.2 imports pkg_resources, which later releases of setuptools lack.
OLDEST := "lightning==2.2.*" "pytorch-lightning==2.2.*" "setuptools<80" "numpy<2" "transformers<4.50"
PYTEST := -m pytest -n 2

.PHONY: demo test test-all test-rest test-cuda test-operators lint bench compat compat-oldest compat-newest

demo: .venv/demo.installed
	@.venv/bin/python examples/demo.py

test: .venv/dev.installed
	.venv/bin/python $(PYTEST) -m "not slow"

test-all: test test-rest

# All that `make test` leaves out: ranks, the browser, compilers, packaging and the simulated devices.
test-rest: test-cuda
	.venv/bin/python $(PYTEST) -m slow

test-cuda: .venv/dev.installed
	.venv/bin/python $(PYTEST) --simulate-cuda

# `make test-all` runs a seeded slice of PyTorch's operator samples, and this runs them all.
test-operators: .venv/dev.installed
	ALL_OPERATOR_SAMPLES=1 .venv/bin/python $(PYTEST) tests/trust/test_operators.py

lint: .venv/dev.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

bench: .venv/dev.installed
	.venv/bin/python benchmarks/run.py

# Not run by CI. They need micromamba. The newest torch comes from pip, and is a download of several GB.
compat: compat-oldest compat-newest

compat-oldest: | .venv-oldest/bin/python
	.venv-oldest/bin/python -m pip install --quiet $(OLDEST) --editable ".[dev]"
	.venv-oldest/bin/python $(PYTEST)

compat-newest: | .venv-newest/bin/python
	.venv-newest/bin/python -m pip install --quiet --upgrade torch lightning pytorch-lightning --editable ".[dev]"
	.venv-newest/bin/python $(PYTEST)

.venv-oldest/bin/python:
	$(CONDA) --prefix ./.venv-oldest python=3.10 pytorch-cpu=2.3 "numpy<2" pip

.venv-newest/bin/python:
	$(CONDA) --prefix ./.venv-newest python=3.14 pip

.venv/bin/python:
	@$(PYTHON) -m venv .venv

.venv/demo.installed: pyproject.toml | .venv/bin/python
	@echo "Installing PyTorch, Lightning and TensorBoard into .venv. This takes a few minutes, once."
	@.venv/bin/python -m pip install --quiet --quiet $(TORCH) --editable .
	@touch $@

.venv/dev.installed: pyproject.toml | .venv/bin/python
	.venv/bin/python -m pip install --quiet $(TORCH) --editable ".[dev]"
	@touch $@ .venv/demo.installed
