# Each target makes .venv first if it is missing or out of date. ARGS goes to the command: make run ARGS=--quick
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
# The pinned versions have no wheels for every Mac, so there pip chooses.
PINS := $(if $(filter Linux,$(shell uname -s)),-c constraints.txt)
NEW_ENOUGH := import sys; sys.version_info >= (3, 11) or sys.exit("The workbench needs Python 3.11 or later, and this is \
	%d.%d. Install a newer one, and name it: make PYTHON=python3.12" % sys.version_info[:2])
# Test files run side by side, so threads must not spin while they wait: they would take another file's core.
PYTEST := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest \
	--numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder

.PHONY: lab run test test-slow test-gpu lint

lab: $(READY)
	$(BIN)/workbench lab $(ARGS)

run: $(READY)
	$(BIN)/workbench run $(ARGS)

test: lint
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(READY)
	$(PYTEST) -m slow $(ARGS)

test-gpu: $(READY)
	$(BIN)/python -m workbench.bench.gpu_check $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml constraints.txt
	@$(BIN)/python -c '$(NEW_ENOUGH)' 2>/dev/null || { $(PYTHON) -c '$(NEW_ENOUGH)' && $(PYTHON) -m venv --clear .venv; }
	$(BIN)/python -m pip install --quiet $(PINS) -e '.[dev]'
	touch $@
