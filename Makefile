PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := -m pip install --quiet --disable-pip-version-check
# The pinned versions need Python 3.11. On 3.10, pip picks what fits.
PINS = $(shell $(BIN)/python -c 'import sys; print("-c constraints.txt" * (sys.version_info >= (3, 11)))')
# RLlib pins an older gymnasium, so the newest is tested from a folder of its own.
NEWEST := $(VENV)/newest-gymnasium
# What `make quick` runs, in about two minutes.
QUICK := tests/core tests/backends tests/pool tests/observe tests/env/test_faults.py \
	tests/env/test_lane.py tests/env/test_reset.py

.PHONY: demo sumo-demo carla-demo test quick lint soak scale bench-services proto constraints

demo: $(VENV)/.demo
	$(BIN)/python examples/cartpole_demo.py

sumo-demo: $(VENV)/.dev
	$(BIN)/python examples/sumo_training.py

carla-demo: $(VENV)/.dev
	$(BIN)/python examples/carla_training.py

test: lint $(NEWEST)
	PYTHONPATH=$(abspath $(NEWEST)) $(BIN)/python -m pytest -q tests/env tests/rpc
	$(BIN)/python -m pytest -q

quick: lint
	$(BIN)/python -m pytest -q -m "not slow" $(QUICK)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak scale: $(VENV)/.dev
	$(BIN)/python -m benchmarks.$@

bench-services: $(VENV)/.dev
	$(BIN)/python -m benchmarks.services

proto: $(VENV)/.dev
	$(BIN)/python -m grpc_tools.protoc -Ienvpool_mgr/_rpc env.proto \
		--descriptor_set_out=envpool_mgr/_rpc/env.desc

# Pins what is installed in the venv.
constraints: $(VENV)/.dev
	{ echo '# Development versions, for Python 3.11 and newer. Written by `make constraints`.'; \
	  $(BIN)/python -m pip freeze --exclude-editable | sed 's/+cpu$$//'; } > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python $(INSTALL) $(PINS) -e '.[rllib]'
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python $(INSTALL) $(PINS) -e '.[rllib,sumo,dev]'
	touch $@ $(VENV)/.demo

$(NEWEST): | $(BIN)/python
	$(BIN)/python $(INSTALL) --no-deps --target $@ gymnasium
