# Each target makes .venv first if it is missing or out of date. ARGS goes to the command: make run ARGS=--quick
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
# The pinned versions have no wheels for every Mac, so there pip chooses.
PINS := $(if $(filter Linux,$(shell uname -s)),-c constraints.txt)
# On Linux, PyPI's torch is a CUDA build of 3 GB. Without an NVIDIA driver, the small CPU build does the same work.
WANTS_CPU_TORCH := $(and $(filter Linux,$(shell uname -s)),$(if $(shell command -v nvidia-smi),,yes))
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
CPU_TORCH := $(BIN)/python -m pip install --quiet $(PINS) --no-deps --retries 1 --timeout 10 --index-url $(TORCH_INDEX) torch \
	|| echo "pip cannot get the CPU build of torch, so it installs the CUDA build, of about 3 GB."
NEW_ENOUGH := import sys; sys.version_info >= (3, 11) or sys.exit("The workbench needs Python 3.11 or later, and this is \
	%d.%d. Install a newer one, and name it: make PYTHON=python3.12" % sys.version_info[:2])
# Test files run side by side, so threads must not spin while they wait: they would take another file's core.
PYTEST := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest \
	--numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder

.PHONY: lab run site test test-slow test-gpu lint

lab: $(READY)
	$(BIN)/workbench lab $(ARGS)

run: $(READY)
	$(BIN)/workbench run $(ARGS)

site: $(READY)
	$(BIN)/workbench site $(ARGS)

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
	$(if $(WANTS_CPU_TORCH),@$(CPU_TORCH))
	$(BIN)/python -m pip install --quiet $(PINS) -e '.[dev,site]'
	touch $@
