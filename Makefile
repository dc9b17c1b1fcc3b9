PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
DEMO := build/demo

.PHONY: test test-all lint format demo gpu-check

test: lint
	$(BIN)/pytest -n 2 -q -m "not slow"

test-all: lint
	$(BIN)/pytest -n 2 -q

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

demo: $(INSTALLED)
	rm -rf $(DEMO)
	$(BIN)/adaptgrit train --config quickstart --output_dir $(DEMO)/run
	$(BIN)/adaptgrit merge $(DEMO)/run --output_dir $(DEMO)/merged
	$(BIN)/python examples/before_and_after.py $(DEMO)/merged

gpu-check: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu_check

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
