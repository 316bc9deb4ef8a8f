PYTHON ?= python3
CONSTRAINTS ?= constraints.txt
LOWEST ?= .venv-lowest
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet $(if $(CONSTRAINTS),--constraint $(CONSTRAINTS))

.PHONY: install train test test-slow test-gpu test-lowest lint reproduce bench bench-accuracy

install: .venv/.core

train: .venv/.core
	$(BIN)/python -m hybridml.train $(ARGS)

test: .venv/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

test-slow: .venv/.launchers
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow $(ARGS)

# Needs CUDA builds of PyTorch and JAX. GPU_PYTHON may name an interpreter that has them.
GPU_PYTHON ?= $(BIN)/python
test-gpu:
	$(GPU_PYTHON) scripts/check_gpu.py $(ARGS)

# The tests again, with each dependency at the lowest version that pyproject.toml allows.
test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/python -m pytest $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

reproduce: .venv/.core
	$(BIN)/python scripts/rpcate_study.py
	$(BIN)/python scripts/dinn_study.py

bench: .venv/.bench
	$(BIN)/python scripts/bench_training.py
	$(BIN)/python scripts/bench_interfaces.py
	$(BIN)/python scripts/bench_balances.py
	$(BIN)/python scripts/bench_constants.py speed
	$(BIN)/python scripts/bench_decisions.py speed
	$(BIN)/python scripts/bench_sensors.py speed --rows 200000
	$(BIN)/python scripts/bench_sensors.py online

bench-accuracy: .venv/.bench
	$(BIN)/python scripts/bench_accuracy.py
	$(BIN)/python scripts/bench_sensors.py accuracy
	$(BIN)/python scripts/bench_dynamics.py
	$(BIN)/python scripts/bench_equation.py
	$(BIN)/python scripts/limit_study.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/pip
	$(PIP) --editable .
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(PIP) --editable '.[dev,optuna]'
	@touch $@ .venv/.core

.venv/.launchers: pyproject.toml | $(BIN)/pip
	$(PIP) --editable '.[dev,mlflow,optuna,ray,slurm]'
	@touch $@ .venv/.dev .venv/.core

.venv/.bench: pyproject.toml | $(BIN)/pip
	$(PIP) --editable '.[bench]'
	@touch $@ .venv/.core

# A version in CONSTRAINTS comes first, and so takes the place of the lowest one.
$(LOWEST)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	{ cat /dev/null $(CONSTRAINTS); grep -oE '"[a-z0-9-]+>=[0-9.]+' pyproject.toml | tr -d '"'; } \
		| sed 's/>=/==/' | awk -F== '!seen[$$1]++' > $(LOWEST)/versions.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/versions.txt --editable '.[dev,optuna]'
	@touch $@
