# Every target first makes .venv, with an editable install. TORCH=2.14.1 picks another torch,
# VENV=... another folder, and ARGS=... is passed on to pytest or to the benchmarks.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0

BIN = $(VENV)/bin
TYPED = $(wildcard torchreparam benchmarks examples tools)
NATIVE = $(shell find $(wildcard csrc tests) -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
INSTALLED = $(VENV)/.installed-$(TORCH)
# Idle OpenMP threads must not spin on the other worker's core.
PYTEST = OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist loadfile
# The tests that wait for a compiler, an exporter or whole other programs.
TOOLING = tests/build $(patsubst %,tests/integration/test_%.py,benchmarks compile compiled_families \
	compiled_rows examples export onnx processes)

.PHONY: install demo test test-tooling bench lint format

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

test: $(INSTALLED)-test
	$(PYTEST) $(addprefix --ignore=,$(TOOLING)) $(ARGS)

test-tooling: $(INSTALLED)-test
	$(PYTEST) $(TOOLING) $(ARGS)

# All that any test needs.
install: $(INSTALLED)-test $(INSTALLED)-clients

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(INSTALLED)-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(TYPED)
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(INSTALLED)-lint
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

$(INSTALLED): pyproject.toml setup.py
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	rm -f $(VENV)/.installed-*
	$(BIN)/python -m pip install --quiet 'torch==$(TORCH)' --editable .
	touch $@

$(INSTALLED)-test $(INSTALLED)-lint: $(INSTALLED)-%: $(INSTALLED)
	$(BIN)/python -m pip install --quiet 'torch==$(TORCH)' --editable '.[$*]'
	touch $@

# The longer checks, one file for each subject.
include $(wildcard make/*.mk)
