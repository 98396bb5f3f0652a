# Every target builds the virtual environment first, if it is missing or out of date.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PEERS ?= .venv-peers
SCORES ?= runs/peers
READY := $(VENV)/.installed

# Through these, a shell could make pytest leave tests out, or exit with 0 before any has run.
unexport $(filter-out PYTEST_XDIST_AUTO_NUM_WORKERS,$(filter PYTEST_%,$(.VARIABLES)))

.PHONY: check test lint docs recordings nightly bench peers wine oldest

check: $(READY)  ## every rule, on the reference; ARGS=--quick passes options
	$(BIN)/minirl check $(ARGS)

test: $(READY)  ## the project's tests, the regressions and the suite's quick subset
	$(BIN)/python -m compileall -q minirl  # once, for the hundreds of processes that the tests start
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadgroup tests regression conformance --quick $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(READY)  ## the pages that are generated from the code
	$(BIN)/python docs/rules.py > docs/rules.md
	$(BIN)/python docs/api.py > docs/api.md

recordings: $(READY)  ## those of the audit's saved recordings that are out of date
	$(BIN)/python -m nightly.audit.recordings

nightly: $(READY)
	$(BIN)/minirl nightly $(ARGS)

# Windows' own Python and wheels, under Wine. This needs Debian's wine and wine64, and micromamba.
# Wine's explorer is switched off: it can outlive the process that starts it, and hold its pipes.
# Python cannot start there if its output is a file, so keep a log with `make wine 2>&1 | tee LOG`.
WINDOWS ?= .venv-windows
WINE := env WINEPREFIX=$(abspath $(WINDOWS))/wine WINEDEBUG=-all KMP_AFFINITY=disabled \
  WINEDLLOVERRIDES="mscoree,mshtml,explorer.exe=;ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b" \
  wine
WINDOWS_PYTHON := $(WINE) $(abspath $(WINDOWS))/python/python.exe
# Linux's pip would follow Linux's dependencies, so every package is named.
WINDOWS_INSTALL := $(BIN)/pip install --quiet --no-deps --upgrade --only-binary=:all: \
  --platform win_amd64 --python-version 3.11 --target $(WINDOWS)/python/Lib/site-packages

wine: $(WINDOWS)/.installed  ## the tests, the suite's quick subset and an audit
	$(WINDOWS_INSTALL) .
	$(WINDOWS_PYTHON) -m pytest -q -n auto --maxprocesses 8 --dist loadgroup tests regression $(ARGS)
	$(WINDOWS_PYTHON) -m minirl check --quick
	$(WINDOWS_PYTHON) -m minirl audit -- $(WINDOWS)/python/python.exe nightly/audit/trainers/vector_ppo.py

$(WINDOWS)/.installed: $(READY)
	micromamba create --yes --quiet --prefix $(abspath $(WINDOWS))/python --channel conda-forge \
	  --platform win-64 python=3.11
	$(WINE) winecfg -v win10
	$(WINDOWS_INSTALL) --requirement .ci/constraints.txt colorama pip
	touch $@

OLDEST ?= .venv-oldest

oldest:  ## the tests, on the oldest versions that pyproject.toml allows
	$(PYTHON) -m venv $(OLDEST)
	$(PYTHON) .ci/oldest.py > $(OLDEST)/constraints.txt
	$(OLDEST)/bin/pip install --quiet --constraint $(OLDEST)/constraints.txt --editable ".[dev]"
	$(OLDEST)/bin/pytest -q -n auto --maxprocesses 8 --dist loadgroup tests regression conformance --quick $(ARGS)

bench: $(READY) $(PEERS)/rllib/.installed $(PEERS)/tianshou/.installed $(PEERS)/sbx/.installed  ## run nothing beside it
	MINIRL_PEERS=$(PEERS) $(BIN)/pytest nightly -v --profile=bench --out=runs/bench $(ARGS)

peers: $(READY) $(addprefix peer-,sb3 rllib torchrl tianshou sbx)  ## the checker, on five libraries
	$(BIN)/python nightly/peers/scoreboard.py $(SCORES) > $(SCORES)/scoreboard.md
	$(if $(ARGS),,cp $(SCORES)/scoreboard.md docs/)

# Cells that fail or crash (exit codes 1 and 3) are what the scoreboard is for.
peer-%: scripts-% audits-%
	$(PEERS)/$*/bin/minirl check $* --evidence both --json $(SCORES)/$*.json \
	  --html $(SCORES)/$*.html $(ARGS) || [ $$? = 1 -o $$? = 3 ]

# They reproduce the findings.
scripts-%: $(PEERS)/%/.installed
	mkdir -p $(SCORES)/$*
	for script in nightly/peers/$*/*.py; do \
	  $(<D)/bin/python $($*_runner) $$script > $(SCORES)/$*/$$(basename $$script .py).txt || exit; \
	done

# The algorithms that no adapter drives, and the options that an audit of one needs.
rllib_audits := impala c51 sac discrete-sac
rllib_impala := --algorithm impala
rllib_c51 := --expect dueling=mean
torchrl_audits := a2c c51 ddpg td3 sac discrete-sac
tianshou_audits := reinforce a2c c51 qrdqn ddpg td3 sac discrete-sac

audits-%: $(PEERS)/%/.installed
	$(foreach name,$($*_audits),$(<D)/bin/minirl audit --json $(SCORES)/$*/$(name).json $($*_$(name)) \
	  -- $(<D)/bin/python nightly/peers/trainers/with_$*.py $(name) || [ $$? = 1 -o $$? = 3 ] || exit;)

# Some of RLlib's scripts start Ray, which this keeps on the machine.
rllib_runner := -c "import minirl.adapters.rllib.local, runpy, sys; runpy.run_path(sys.argv[1])"

# The peers want other versions of gymnasium than each other, and TorchRL's prioritized replay
# loads only with the torch that it was built for.
atari_packages := ale-py opencv-python-headless
sb3_packages := torch==2.13.0 stable-baselines3==2.9.2 sb3-contrib==2.9.2 $(atari_packages)
rllib_packages := torch==2.13.0 "ray[rllib]==2.61.0"
torchrl_packages := torch==2.14.1 torchrl==0.15.0
sbx_packages := torch==2.13.0 sbx-rl==0.28.0
tianshou_packages := torch==2.13.0 tianshou==2.1.0 $(atari_packages)

.PRECIOUS: $(PEERS)/%/.installed
$(PEERS)/%/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $($*_packages) --editable .
	touch $@

$(READY): pyproject.toml .ci/constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint .ci/constraints.txt --editable ".[dev]"
	touch $@
