PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: train test test-learning lint scorecard bench

train: .venv/.base
	$(BIN)/python examples/humanoid.py

test: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m "not slow"

# All tests of learning, the slow ones too. On other seeds: make test-learning ARGS="--seed-shift 1"
test-learning: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m learning $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Judges a change of the learner. For one family and two variants: make scorecard ARGS="plant --variants default curvature"
scorecard: .venv/.dev
	$(INSTALL) dm-control
	$(BIN)/python -m benchmarks.scorecard $(ARGS)

# Trains what benchmarks/results lacks, and prints the tables. For a short trial: make bench ARGS=--quick
bench: .venv/.dev
	$(BIN)/python -m benchmarks.compare $(ARGS)
ifndef ARGS
	$(INSTALL) dm-control box2d minatar highway-env sbx-rl d3rlpy
	for suite in dm_control small sparse choices coordination memory goals boards; do $(BIN)/python -m benchmarks.suite $$suite || exit; done
	for table in zoo logs finetuning images speed time_to_return; do $(BIN)/python -m benchmarks.$$table || exit; done
endif

.venv/.base: setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.dev: .venv/.base
	$(INSTALL) --editable ".[dev,zoo,tune,ray,onnx]"
	touch $@
