PYTHON ?= python3
BIN := .venv/bin
# Compiling is most of the tests' time and uses one core, so two workers nearly halve it.
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup
# JAX's CUDA build where there is an NVIDIA GPU. Override with EXTRA=cuda13, EXTRA=tpu or EXTRA= for the CPU.
EXTRA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda)

.PHONY: demo test test-all test-cluster lint install

demo: install
	$(BIN)/python main.py --config=configs/vos.py

test: install
	$(PYTEST) -m "not slow and not cluster and not exhaustive"

test-all: test
	$(PYTEST) -m slow
	XLA_FLAGS= $(PYTEST) -m optimised

# As root. ONLY is an expression for pytest's -k. One worker, because each test fills the cores with its own processes.
test-cluster: install
	$(BIN)/uv sync --locked --inexact --python $(BIN)/python --group cluster $(if $(EXTRA),--extra $(EXTRA))
	tests/cluster/install.sh
	$(BIN)/pytest -m cluster tests/cluster -k "$(ONLY)"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(BIN)/uv
	$(BIN)/uv sync --locked --inexact --python $(BIN)/python $(if $(EXTRA),--extra $(EXTRA))

$(BIN)/uv:
	$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'jaxtrain needs Python 3.11 or later: make PYTHON=python3.11')"
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
