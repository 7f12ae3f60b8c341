# Every target sets up what it needs in a local virtual environment.
unexport PYTHONDONTWRITEBYTECODE
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MINIO := $(VENV)/minio/bin/minio
# Most installed modules are never imported, so they are compiled only on use.
INSTALL := $(BIN)/pip install --quiet --no-compile -c constraints.txt

.PHONY: demo test pytest lint wheel test-gpu test-slow bench bench-compare

demo: $(VENV)/demo.ready
	$(BIN)/python examples/mnist.py

test:
	$(MAKE) -j 3 lint wheel pytest

# Three workers, because many tests wait for other processes. Idle OpenMP threads must not spin on the shared cores.
pytest: $(VENV)/test.ready $(MINIO)
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 3 --dist loadgroup

wheel:
	PYTHON=$(PYTHON) bash tests/wheel.sh

lint: $(VENV)/test.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-gpu: $(VENV)/test.ready
	$(BIN)/pytest -q -m cuda

test-slow: $(VENV)/test.ready $(MINIO)
	$(BIN)/pytest -q -m slow

# LitData and Mosaic streaming ask for torchvision, which they do not need here and which a CPU build of torch cannot load.
# TorchRL would downgrade tensordict, which is a peer too.
bench: $(VENV)/bench.ready
	$(INSTALL) --no-deps litdata mosaicml-streaming torchrl
	$(BIN)/python -m tests.support.minio
	$(BIN)/python -m benchmarks $(ARGS)

bench-compare: $(VENV)/bench.ready
	$(BIN)/python -m benchmarks.compare $(ARGS)

$(MINIO): | $(VENV)/test.ready
	$(BIN)/python -m tests.support.minio

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.ready: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(INSTALL) --editable . --group $*
	touch $@
