PYTHON ?= python3
BIN := .venv/bin
SOURCES := app/shardstudio components/shardstudio_ui training benchmarks
# gpu-check runs where nothing is installed.
export PYTHONPATH := $(CURDIR)/app:$(CURDIR)/components
DEV_TOOLS = $(shell $(BIN)/python -c 'import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["dev"])')

# `make run TORCH=cu126` installs that build of torch; it then stays until another is named.
TORCH_PIN := $(shell grep '^torch==' requirements.txt)
# gpu-check installs nothing. It takes the Python that is named, or else .venv's, or else python3.
AT_HAND := $(if $(filter file,$(origin PYTHON)),$(firstword $(wildcard $(BIN)/python) $(PYTHON)),$(PYTHON))

.PHONY: run test test-slow lint wheel-check windows-check gpu-check profiles torch

run: .venv/.run
	$(BIN)/python app.py $(ARGS)

# Without cached bytecode, each server and command that a test starts would compile the app anew.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist loadgroup

test: .venv/.dev
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/.dev
	$(PYTEST) -m slow $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(SOURCES)
	$(BIN)/mypy --follow-imports=silent app.py launch.py
	$(BIN)/lint-imports

wheel-check: .venv/.dev
	$(BIN)/python .ci/check_wheel.py

windows-check:
	.ci/wine-python -m pytest -n 2 --dist loadgroup --timeout 900 -m "not (slow or workers)" $(ARGS)

# After a change to the catalog, the tracer, or the pins of torch, diffusers or transformers.
profiles: .venv/.run
	$(BIN)/python -m shardstudio.runtime.tracing

gpu-check:
	$(AT_HAND) -m benchmarks.gpu_check $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

torch: | $(BIN)/python
	$(BIN)/pip install $(TORCH_PIN)+$(TORCH) --index-url https://download.pytorch.org/whl/$(TORCH)

# After the chosen torch, so that the default one is not downloaded as well. The app itself is
# installed too, for `from shardstudio import shard` in the user's own scripts.
.venv/.run: requirements.txt requirements-no-deps.txt pyproject.toml | $(BIN)/python $(if $(TORCH),torch)
	$(BIN)/pip install --requirement requirements.txt --editable .
	$(BIN)/pip install --no-deps --requirement requirements-no-deps.txt
	touch $@

.venv/.dev: .venv/.run
	$(BIN)/pip install $(DEV_TOOLS)
	touch $@
