# Each target sets up what it needs, in .venv. All that it takes is Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo test test-slow test-backends lint

install: $(VENV)/.installed
	@$(BIN)/python -m compileall -q raygpu

# uv installs in seconds what takes pip minutes. Torch is left to pip, whose configuration may
# name a build that suits the machine, such as a small one for CPUs; uv then keeps that.
$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps uv torch
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode \
		--constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	RAYGPU_HOME="$${RAYGPU_HOME:-$(CURDIR)/.demo}" $(BIN)/python examples/demo.py

test: install
	$(BIN)/python -m pytest -m 'not slow and not backend'

# What CI has no time for. Run it before a release.
test-slow: install
	$(BIN)/python -m pytest -m slow

# Needs root and the servers that .ci/run installs, and skips what it lacks.
test-backends: install
	$(BIN)/python -m pytest -m 'backend and not slow'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
