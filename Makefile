# Every target sets up what it needs, in .venv/ and .cache/. Nothing is installed on the host.
PYTHON ?= python3
LABS ?= 8

BIN := .venv/bin
READY := .venv/ready
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
SHELL_SCRIPTS := $(filter-out %.csh,$(wildcard hooks/*)) tests/lab/enter tests/lab/python .ci/run

.PHONY: test lint unit lab lab-tests demo soak bench hardware clean

test: lint unit lab-tests

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || \
		{ echo "Python 3.10 or later is needed: make PYTHON=/path/to/python3" >&2; exit 1; }
	@$(PYTHON) -m venv .venv || \
		{ echo "Python's venv module is missing: sudo apt-get install python3-venv" >&2; exit 1; }
	$(PIP) install 'pip>=25.1'
	$(PIP) install --group dev --editable .
	@touch $@

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tests/lab/rig/build.py tools
	LD_LIBRARY_PATH=$$(echo .cache/tree/usr/lib/*-linux-gnu) \
		.cache/tree/usr/bin/shellcheck $(SHELL_SCRIPTS)

unit: $(READY)
	$(BIN)/pytest -q tests/unit

lab: $(READY)
	@$(BIN)/python tests/lab/rig/build.py

# The tests mostly wait for schedulers, so several labs run side by side.
lab-tests: lab
	$(BIN)/pytest -q tests/lab --dist worksteal --tx '$(LABS)*popen//python=tests/lab/python'

demo: $(READY)
	@if $(BIN)/python tests/lab/rig/build.py; then tests/lab/python -m tests.lab.demo; \
	else $(BIN)/python -m tests.lab.demo_without_lab; fi

soak: lab
	tests/lab/python -m tests.benchmarks.soak $(ARGS)

bench: lab
	tests/lab/python -m tests.benchmarks.bench $(ARGS)

# EXTRAS names the back ends to install first, such as EXTRAS=pycuda,torch,cupy-cuda12x.
hardware: $(READY)
	$(PIP) install --editable '.$(if $(EXTRAS),[$(EXTRAS)])'
	$(BIN)/pytest -m gpu -s tests/hardware

clean:
	rm -rf .venv .cache
