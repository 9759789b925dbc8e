# Every target sets up what it needs in .venv.
VENV := .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-slow test-new-numpy lint docs bench

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

test: $(VENV)/.dev
	$(PYTEST)

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow

# numba-cuda needs mending under NumPy 2.5, which only Python 3.12 and later can install.
NEWER_PYTHON ?= python3.12
test-new-numpy:
	$(NEWER_PYTHON) -m venv $(VENV)-numpy
	$(VENV)-numpy/bin/python -m pip install --quiet --editable ".[cuda]" "numpy>=2.5" pytest pytest-xdist hypothesis
	$(VENV)-numpy/bin/python -m pytest -n 2 tests/cuda -m "slow or not slow" -k "stand_in or variant"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy opframe kernels
	$(BIN)/lint-imports
	$(BIN)/python scripts/generate_docs.py --check

docs: $(VENV)/.dev
	$(BIN)/python scripts/generate_docs.py

# make bench NAME=convolution
bench: $(VENV)/.dev
	$(BIN)/python benchmarks/$(NAME).py

$(BIN)/python:
	python3 -m venv $(VENV)

$(VENV)/.demo: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[demo]"
	touch $@

# Tests read only the ONNX files in these, so their dependencies are left out.
MODEL_PACKAGES := silero-vad==6.3 rapidocr==3.10.0
$(VENV)/.dev: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev,demo,cuda,onnx,caffe2,mpi]"
	$(BIN)/python -m pip install --quiet --no-deps $(MODEL_PACKAGES)
	touch $@

include gpu.mk platforms.mk windows.mk
