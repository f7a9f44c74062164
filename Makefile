# Each target makes .venv first if it is missing or out of date. ARGS goes to the command: make run ARGS=--quick
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: lab run test test-gpu lint

lab: $(READY)
	$(BIN)/workbench lab $(ARGS)

run: $(READY)
	$(BIN)/workbench run $(ARGS)

test: lint
	$(BIN)/python -m pytest $(ARGS)

test-gpu: $(READY)
	$(BIN)/python -m workbench.measure.gpu_check $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
