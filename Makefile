# Every target sets up what it needs, in .venv/, .cache/ and wheels/. Nothing is installed on the host.
PYTHON ?= python3
LABS ?= 10

BIN := .venv/bin
READY := .venv/ready
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
# The tests mostly wait for schedulers, so several labs run side by side.
IN_LABS := $(BIN)/pytest -q --dist worksteal --tx '$(LABS)*popen//python=tests/lab/python'
IN_GUEST := tests/wide/guest tests/lab/python -m pytest -q --color=no -p no:cacheprovider
SHELL_SCRIPTS := $(filter-out %.csh,$(wildcard hooks/*)) tests/lab/enter tests/lab/python \
	tests/wide/guest .ci/run
SLURM_TESTS := $(wildcard tests/lab/test_slurm_*.py)
SUBMIT_TESTS := $(addprefix tests/lab/test_,job_endings.py recipes.py submit.py submit_kinds.py \
	sweep_faults.py my_jobs.py ranks.py time_limits.py what_was_asked.py)

.PHONY: test test-wide test-slurm test-guest lint unit browser-tests lab lab-tests demo \
	soak soak-kinds soak-site bench wheels hardware clean

test: lint unit browser-tests lab-tests

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || \
		{ echo "Python 3.10 or later is needed: make PYTHON=/path/to/python3" >&2; exit 1; }
	@$(PYTHON) -m venv .venv || \
		{ echo "Python's venv module is missing: sudo apt-get install python3-venv" >&2; exit 1; }
	$(PIP) install 'pip>=25.1'
	$(PIP) install --group dev --editable '.[html]'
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
	$(BIN)/pytest -q --numprocesses auto tests/unit

browser-tests: $(READY)
	@$(BIN)/python -m tests.browser.build
	$(BIN)/pytest -q tests/browser

lab: $(READY)
	@$(BIN)/python tests/lab/rig/build.py

lab-tests: lab
	$(IN_LABS) -m 'not slow' tests/lab

# First `make test` on the lowest allowed versions, then the slow lab tests and the slow real parts.
test-wide: lab
	@$(BIN)/python -m tests.wide.build
	@$(BIN)/python -m tests.browser.build
	.cache/lowest/bin/python -m pytest -q tests/unit tests/browser
	LAB_ENVIRONMENT=lowest $(IN_LABS) --maxfail 8 -m 'not cupy and not slow' tests/lab
	$(IN_LABS) -m slow tests/lab
	$(IN_LABS) tests/wide
	$(MAKE) test-slurm test-guest

# Newer releases of Slurm: first on this kernel, then in a guest that has cgroup v2 alone.
test-slurm: lab
	@$(BIN)/python -m tests.wide.slurm_versions
	set -e; for tree in .cache/slurm-*/; do \
		export LAB_SLURM=$$(basename $$tree); tests/lab/enter slurmd -V; \
		$(IN_LABS) $(SLURM_TESTS) tests/wide/test_slurm_layouts.py; \
		$(IN_LABS) -k slurm $(SUBMIT_TESTS); \
		$(IN_GUEST) -m cgroups $(SLURM_TESTS); \
	done

# Grid Engine's confinement on a kernel that has cgroup v2 alone, and under a real systemd.
test-guest: lab
	@$(BIN)/python -m tests.wide.slurm_versions
	$(IN_GUEST) tests/lab/test_sge_confinement.py
	$(IN_GUEST) tests/wide/test_systemd.py

demo: $(READY)
	@if $(BIN)/python tests/lab/rig/build.py; then tests/lab/python -m tests.lab.demo; \
	else $(BIN)/python -m tests.lab.demo_without_lab; fi

soak: lab
	tests/lab/python -m tests.benchmarks.soak $(ARGS)

soak-kinds: lab
	tests/lab/python -m tests.benchmarks.mixed_soak $(ARGS)

soak-site: lab
	tests/lab/python -m tests.benchmarks.site_soak $(ARGS)

bench: lab
	tests/lab/python -m tests.benchmarks.bench $(ARGS)

# For a GPU host with no network. HOST_PYTHON is that host's, if it differs from this one's.
wheels: $(READY)
	$(BIN)/python tests/hardware/tier.py wheels --extras '$(EXTRAS)' --python-version '$(HOST_PYTHON)'

# EXTRAS names back ends that the host lacks, such as EXTRAS=pycuda,torch,cupy-cuda12x.
hardware:
	$(PYTHON) tests/hardware/tier.py run --extras '$(EXTRAS)' $(ARGS)

clean:
	rm -rf .venv .cache wheels
