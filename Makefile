PYTHON ?= python3
BIN := .venv/bin
IN_VENV := PATH="$(CURDIR)/$(BIN):$$PATH"
NATIVE_SOURCES := CMakeLists.txt setup.py $(shell find csrc -type f)
OLDEST_TRITON := .venv/triton-3.6

.PHONY: setup demo test lint bench bench-docs bench-core bench-variants bench-corners bench-compat bench-importance bench-metrics bench-training sanitize mutate floors gpu-compile gpu-check test-windows test-arm check-macos test-two-hosts bench-distributed

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt $(NATIVE_SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/fastmine train --out runs/demo --numbered

# The workers fill the cores, so a test has one thread unless conftest.py gives it two, and an idle
# thread must not spin.
test: setup
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	find csrc python_tests -name '*.h' -o -name '*.cpp' -o -name '*.cu*' | xargs $(BIN)/clang-format --dry-run --Werror
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# One at a time, even under make -j.
bench:
	$(MAKE) -j1 bench-core bench-variants bench-corners bench-compat bench-importance bench-metrics bench-training bench-distributed

# bench-docs runs only the cases that the manual shows.
bench-docs: CASES := -k documented
bench-docs bench-core: setup
	mkdir -p build
	$(IN_VENV) MALLOC_ARENA_MAX=1 pytest -q bench/test_operations.py $(CASES) --benchmark-quiet --disable-warnings --benchmark-json build/bench.json
	$(BIN)/python -m bench.report build/bench.json

bench-corners: setup
	$(IN_VENV) python -m bench.corners

bench-variants: setup
	$(IN_VENV) python -m bench.softmax_variants

bench-compat: setup
	$(IN_VENV) MALLOC_ARENA_MAX=1 pytest -q -s bench/compat

bench-importance: setup
	$(IN_VENV) python -m bench.importance.speed

bench-distributed: setup
	$(IN_VENV) python -m bench.distributed

bench-metrics: setup
	$(IN_VENV) python -m bench.metrics

bench-training: setup
	$(IN_VENV) python -m bench.training.commands
	$(IN_VENV) python -m bench.training.peers

sanitize: setup
	$(IN_VENV) python -m tools.sanitize

mutate: setup
	$(IN_VENV) python -m tools.mutate

floors: setup
	$(BIN)/python -m tools.check_floors $(ARGS)

test-windows: setup
	$(BIN)/python -m tools.other_systems.windows $(ARGS)

test-two-hosts: setup
	$(BIN)/python -m tools.two_hosts

test-arm: setup
	$(BIN)/python -m tools.other_systems.arm $(ARGS)

check-macos: setup
	$(BIN)/python -m tools.other_systems.macos

$(OLDEST_TRITON): | .venv/installed
	$(BIN)/python -m pip install --no-deps --target $@ triton==3.6.0

gpu-compile: setup $(OLDEST_TRITON)
	$(BIN)/python -m tools.gpu_compile --also-triton $(OLDEST_TRITON)

# GPU machines often have no network, so this uses the machine's own Python and torch.
gpu-check:
	$(PYTHON) -m tools.gpu_check $(ARGS)
