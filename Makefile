# Each target does its own set-up, in .venv.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
LIGHTNING ?= lightning
WORKERS ?= 4
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install -qq --disable-pip-version-check

.PHONY: demo test test-gpu lint benchmark

demo: $(VENV)/.installed
	@$(BIN)/collguard demo

test: $(VENV)/.developer
	$(BIN)/pytest -n $(WORKERS) $(ARGS)

# Needs a CUDA build of torch: make test-gpu TORCH=torch
test-gpu: $(VENV)/.developer
	$(BIN)/pytest -n $(WORKERS) -m gpu $(ARGS)

lint: $(VENV)/.developer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# NAME is one of the scripts in benchmarks/, with its arguments: make benchmark NAME="overhead.py cpu"
benchmark: $(VENV)/.developer
	@$(PIP) accelerate
	$(BIN)/python benchmarks/$(NAME)

$(VENV)/.installed: pyproject.toml
	@echo "Installing into $(VENV), which takes a few minutes the first time."
	@test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@$(PIP) "$(TORCH)"
	@$(PIP) "$(LIGHTNING)" --editable .
	@touch $@

# litdata requires torchvision, which it needs only for images, and which would replace the torch chosen above.
$(VENV)/.developer: $(VENV)/.installed
	$(PIP) --editable ".[dev]"
	$(PIP) --no-deps litdata
	@touch $@
