PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
CUDA_READY := .venv-cuda/.installed

.PHONY: demo test test-all test-fast test-cuda lint benchmark lock

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/pytest -q -n 2

test-all: $(READY) $(CUDA_READY)
	$(BIN)/pytest -q -n 2 tests --exhaustive
	tests/cuda/python -m pytest -q -n auto tests/cuda --exhaustive

test-fast: $(READY)
	$(BIN)/pytest -q -n 2 -m "not slow"

test-cuda: $(CUDA_READY)
	tests/cuda/python -m pytest -q -n auto tests/cuda

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(READY)
	$(BIN)/python -m benchmarks.compare

lock:
	{ head -n 1 requirements-dev.txt; $(BIN)/pip freeze --exclude-editable | sed 's/+cpu//'; } > .lock
	mv .lock requirements-dev.txt

$(READY): requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt
	$(BIN)/pip install -q --no-deps -e .
	touch $@

$(CUDA_READY): requirements-cuda.txt requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv .venv-cuda
	grep -v '^torch==' requirements-dev.txt > .venv-cuda/constraints.txt
	.venv-cuda/bin/pip install -q -c .venv-cuda/constraints.txt -r requirements-cuda.txt -e .
	touch $@
