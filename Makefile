# Every target builds the virtual environment first, if it is missing or out of date.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: check test lint nightly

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

$(READY): pyproject.toml .ci/constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint .ci/constraints.txt --editable ".[dev]"
	touch $@
