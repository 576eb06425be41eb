# Each target does its own set-up, in a virtual environment of its own under this name.
VENV ?= .venv
PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
TORCH ?= torch==2.13.0
GPU_TORCH ?= torch==2.11.0
LIGHTNING ?= lightning
WORKERS ?= 6
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install -qq --no-compile --disable-pip-version-check
# uv takes seconds where pip takes minutes. It does not read pip's settings, such as a mirror, so pip is the fallback.
install = $(BIN)/uv pip install --quiet --python $(BIN)/python $(1) || $(PIP) $(1)
# Nothing is compiled when it is installed, so with this set every new interpreter would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-unit test-gpu test-slurm test-integrations test-versions test-oldest test-newest lint docs bytecode benchmark

demo: $(VENV)/.installed
	@$(BIN)/collguard demo

test: bytecode
	$(BIN)/pytest -n $(WORKERS) --dist worksteal $(ARGS)

test-all:
	$(MAKE) test ARGS="--all-cases $(ARGS)"

test-unit: bytecode
	$(BIN)/pytest tests/unit $(ARGS)

test-gpu:
	$(MAKE) test VENV=$(VENV)-gpu TORCH=$(GPU_TORCH) ARGS="-m gpu $(ARGS)"

# Needs root, and SLURM's programs. On Debian: apt-get install slurmctld slurmd slurm-client munge iproute2
test-slurm: bytecode
	$(BIN)/pytest -n $(WORKERS) --dist worksteal tests/slurm $(ARGS)

# Ray, litgpt, DeepSpeed, and installing the package as users do. Some are skipped without a GPU.
test-integrations:
	$(MAKE) $(VENV)-integrations/.integrations VENV=$(VENV)-integrations
	$(VENV)-integrations/bin/pytest tests/integrations $(ARGS)

test-versions: test-oldest test-newest

test-oldest:
	$(MAKE) test VENV=$(VENV)-oldest PYTHON=$(OLDEST_PYTHON) TORCH=torch==2.6.0 LIGHTNING=lightning==2.4.0

# Delete its environment to move on to a later release.
test-newest:
	$(MAKE) test VENV=$(VENV)-newest TORCH=torch LIGHTNING=lightning

lint: $(VENV)/.developer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the site in build/site. A broken link or anchor fails the build.
docs: $(VENV)/.docs
	NO_MKDOCS_2_WARNING=1 PATH="$(abspath $(BIN)):$$PATH" $(BIN)/mkdocs build

bytecode: $(VENV)/.compiled

# NAME is one of the scripts in benchmarks/, with its arguments: make benchmark NAME="overhead.py cpu"
benchmark: $(VENV)/.developer
	@$(call install,"$(TORCH)" accelerate)
	$(BIN)/python benchmarks/$(NAME)

# torch comes through pip, whose settings may point to a build for this machine. Naming it again keeps that build.
$(VENV)/.installed: pyproject.toml
	@echo "Installing into $(VENV), which can take a few minutes the first time."
	@test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@$(PIP) --no-deps "$(TORCH)" uv
	@$(call install,"$(TORCH)" "$(LIGHTNING)" --editable .)
	@touch $@

# litdata requires torchvision, which it needs only for images, and which would replace the torch chosen above.
$(VENV)/.developer: $(VENV)/.installed
	@$(call install,"$(TORCH)" "$(LIGHTNING)" --editable ".[dev]")
	@$(call install,--no-deps litdata)
	@touch $@

# Compiles what the tests import once, before all workers would at the same time. The tests report any error themselves.
$(VENV)/.compiled: $(VENV)/.developer
	@$(BIN)/pytest --collect-only > /dev/null || true
	@touch $@

# The docs extra without the package, since the site needs no torch. ruff formats its signatures.
$(VENV)/.docs: pyproject.toml
	@test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@test -x $(BIN)/uv || $(PIP) uv
	@$(call install,$(shell sed -n 's/^docs = \[\(.*\)\]$$/\1/p' pyproject.toml | sed 's/", "/" "/g'))
	@touch $@

$(VENV)/.integrations: $(VENV)/.developer
	$(PIP) --editable ".[integrations]"
	@touch $@
