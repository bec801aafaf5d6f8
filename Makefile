PYTHON ?= python3
BIN := .venv/bin
ECOSYSTEM := .venv-ecosystem/bin
CONDA := micromamba create -q -y -c conda-forge -p $(CURDIR)/
UV := .venv-uv/bin/uv pip install -q --no-cache --only-binary :all:
# The torchvision builds that exist for each processor.
ifeq ($(shell uname -m),aarch64)
VISION := torch==2.9.1 torchvision==0.24.1
else
VISION := torch==2.14.1 torchvision==0.29.1
endif

# The tests start hundreds of interpreters, which would each compile the same modules.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo environments test test-slow test-unit test-programs test-device test-ecosystem test-pythons test-windows test-gpu lint bench-quick bench bench-gains bench-race bench-more

demo: .venv/ready
	$(BIN)/python examples/image_folder.py

environments: $(foreach name,venv venv-ecosystem venv-oldest venv-newest venv-windows,.$(name)/ready)

test: .venv/ready
	$(BIN)/pytest -q -n 5 --dist worksteal -m "not programs and not slow"

test-slow: .venv/ready
	$(BIN)/pytest -q -n 5 --dist worksteal -m "slow and not programs"

test-unit: .venv/ready
	$(BIN)/pytest -q tests/unit

test-programs: .venv/ready
	$(BIN)/pytest -q -n 3 --dist worksteal -m programs

test-device: .venv/ready
	$(BIN)/pytest -q -n 4 --dist worksteal tests/device -m "not alone"
	$(BIN)/pytest -q -n 2 tests/device -m alone

test-ecosystem: .venv-ecosystem/ready
	$(ECOSYSTEM)/pytest -q -n 2 --dist worksteal tests/ecosystem

test-pythons: .venv-oldest/ready .venv-newest/ready
	.venv-oldest/bin/python -m pytest -q tests/platforms tests/unit/platform tests/unit/state
	.venv-newest/bin/python -m pytest -q tests/platforms tests/unit/platform tests/unit/state

# Python under Wine cannot open its streams unless they are pipes, nor OpenMP start with affinity.
test-windows: SHELL := bash
test-windows: .SHELLFLAGS := -o pipefail -c
test-windows: .venv-windows/ready
	echo | WINEDEBUG=-all KMP_AFFINITY=disabled WINEPREFIX=$(CURDIR)/.venv-windows/wine \
		WINEPATH=Z:$(CURDIR)/.venv-windows/Library/bin \
		wine .venv-windows/python.exe -m pytest -q --confcutdir tests/platforms tests/platforms 2>&1 | cat

# In your own environment: it needs this package, pytest and a CUDA build of torch.
test-gpu:
	$(PYTHON) -m pytest -m gpu tests/integration/test_gpu.py

lint: .venv/ready
	$(BIN)/pip install -q -e '.[lint]'
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench-quick: .venv/ready
	$(BIN)/python benchmarks/arena.py --quick

bench: .venv/ready
	$(BIN)/pip install -q -e '.[bench]'
	$(BIN)/python benchmarks/arena.py

bench-gains: .venv-ecosystem/ready
	$(ECOSYSTEM)/pip install -q -e '.[bench-gains]'
	$(ECOSYSTEM)/python benchmarks/gains.py

bench-race: .venv-ecosystem/ready
	$(ECOSYSTEM)/pip install -q -e '.[bench-race]'
	$(ECOSYSTEM)/python benchmarks/race.py --rounds 3
	$(ECOSYSTEM)/python benchmarks/miss_cost.py

bench-more: .venv/ready
	for name in same_process simulated during_training watch_cost check_cost store_cost idle_cost observe_cost extremes faults plans regressions; do \
		$(BIN)/python benchmarks/$$name.py || exit 1; done

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0 -e '.[test]'
	touch $@

.venv-uv/ready:
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install -q uv
	touch $@

# Every dependency is at its floor.
.venv-oldest/ready: pyproject.toml | .venv-uv/ready
	$(CONDA).venv-oldest python=3.10 pytorch-cpu=2.6
	$(UV) --python .venv-oldest --resolution lowest-direct --reinstall-package numpy --reinstall-package jinja2 -r pyproject.toml
	$(UV) --python .venv-oldest hypothesis pytest pytest-timeout
	touch $@

# One after the other: micromamba locks its cache.
.venv-newest/ready: pyproject.toml | .venv-oldest/ready
	$(CONDA).venv-newest python=3.15
	$(UV) --python .venv-newest -r pyproject.toml torch==2.16.0 hypothesis pytest pytest-timeout
	touch $@

# The newest pydantic does not load under Wine 8.
.venv-windows/ready: pyproject.toml | .venv-newest/ready
	$(CONDA).venv-windows --platform win-64 python=3.11
	$(UV) --target .venv-windows/Lib/site-packages --python-platform windows --python-version 3.11 \
		-r pyproject.toml torch==2.6.0 'numpy<2' pydantic==2.7.0 pytest
	touch $@

.venv-ecosystem/ready: pyproject.toml
	$(PYTHON) -m venv .venv-ecosystem
	$(ECOSYSTEM)/pip install -q $(VISION) -e '.[test,ecosystem]'
	touch $@
