PYTHON ?= python3
BIN := .venv/bin
ECOSYSTEM := .venv-ecosystem/bin
# The torchvision builds that exist for each processor.
ifeq ($(shell uname -m),aarch64)
VISION := torch==2.9.1 torchvision==0.24.1
else
VISION := torch==2.14.1 torchvision==0.29.1
endif

.PHONY: demo test test-unit test-programs test-device test-ecosystem test-gpu lint bench-quick bench bench-gains bench-race bench-more

demo: .venv/ready
	$(BIN)/python examples/image_folder.py

test: .venv/ready
	$(BIN)/pytest -q -n 5 --dist worksteal -m "not programs"

test-unit: .venv/ready
	$(BIN)/pytest -q tests/unit

test-programs: .venv/ready
	$(BIN)/pytest -q -n 2 -m programs

test-device: .venv/ready
	$(BIN)/pytest -q -n 4 --dist worksteal tests/device -m "not alone"
	$(BIN)/pytest -q -n 2 tests/device -m alone

test-ecosystem: .venv-ecosystem/ready
	$(ECOSYSTEM)/pytest -q -n 2 tests/ecosystem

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

bench-more: .venv/ready
	for name in same_process simulated during_training watch_cost store_cost idle_cost observe_cost extremes faults plans regressions; do \
		$(BIN)/python benchmarks/$$name.py || exit 1; done

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0 -e '.[test]'
	touch $@

.venv-ecosystem/ready: pyproject.toml
	$(PYTHON) -m venv .venv-ecosystem
	$(ECOSYSTEM)/pip install -q $(VISION) -e '.[test,ecosystem]'
	touch $@
