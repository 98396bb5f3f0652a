# Every target builds the virtual environment first, if it is missing or out of date.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PEERS ?= .venv-peers
READY := $(VENV)/.installed

.PHONY: check test lint nightly bench

check: $(READY)  ## the conformance suite, on the reference; ARGS=--quick passes options
	$(BIN)/minirl check $(ARGS)

test: $(READY)  ## the project's tests, the regressions and the suite's quick subset
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadgroup tests regression conformance --quick $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

nightly: $(READY)
	$(BIN)/minirl nightly $(ARGS)

bench: $(READY) $(PEERS)/rllib/.installed $(PEERS)/tianshou/.installed  ## run nothing beside it
	MINIRL_PEERS=$(PEERS) $(BIN)/pytest nightly -v --profile=bench --out=runs/bench $(ARGS)

# The peers want other versions of gymnasium than minirl's pins, and than each other.
rllib_packages := "ray[rllib]==2.61.0"
tianshou_packages := tianshou==2.1.0

$(PEERS)/%/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.13.0 $($*_packages) --editable .
	touch $@

$(READY): pyproject.toml .ci/constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint .ci/constraints.txt --editable ".[dev]"
	touch $@
