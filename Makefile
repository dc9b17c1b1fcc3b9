PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
DEMO := build/demo
PACK := build/gpu-pack
OLDEST := build/oldest-transformers
COLAB := build/colab
PARITY := tests/training/test_module.py tests/export tests/model/test_loading.py tests/model/adapters/test_pissa.py
SIMULATED := test-t4 test-l4

.PHONY: test test-all test-real $(SIMULATED) lint format demo gpu-pack gpu-verdict gpu-check install-check colab-check

test: lint
	$(BIN)/pytest -n 2 -q -m "not slow"
	$(MAKE) -j 2 --output-sync $(SIMULATED) GPU_TESTS="-m smoke"

test-all: lint $(OLDEST) $(INSTALLED)-all
	$(BIN)/pytest -n 2 -q
	$(MAKE) -j 2 --output-sync $(SIMULATED)
	PYTHONPATH=$(abspath $(OLDEST)) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/pytest -p xdist.plugin -n 2 -q -m "not slow" $(PARITY)

test-real: $(INSTALLED)
	ADAPTGRIT_TEST_REAL=1 $(BIN)/pytest -q tests/real $(ARGS)

# tests/gpu on a simulated card. The simulation takes over its process, so each card has its own.
$(SIMULATED): test-%: $(INSTALLED)
	ADAPTGRIT_TEST_GPU=$* $(BIN)/pytest -q tests/gpu $(GPU_TESTS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/python docs/write_flags.py
	$(BIN)/python docs/write_keywords.py
	$(BIN)/python -m docs.write_families

demo: $(INSTALLED)
	rm -rf $(DEMO)
	$(BIN)/adaptgrit train --config quickstart --output_dir $(DEMO)/run
	$(BIN)/adaptgrit merge $(DEMO)/run --output_dir $(DEMO)/merged
	$(BIN)/python examples/before_and_after.py $(DEMO)/merged

gpu-pack:
	$(PYTHON) -m benchmarks.gpu_pack --output_dir $(PACK)

# A checkout that has the pack and no .venv has been copied to a GPU machine, whose own Python is used.
OFFLINE ?= $(if $(wildcard $(INSTALLED)),,$(wildcard $(PACK)))

GPU_CHECK = $(if $(OFFLINE),$(PYTHON),$(BIN)/python) -m benchmarks.gpu_check $(if $(OFFLINE),--pack $(PACK))

gpu-verdict: $(if $(OFFLINE),,$(INSTALLED))
	$(GPU_CHECK) --verdict $(ARGS)

gpu-check: $(if $(OFFLINE),,$(INSTALLED))
	$(GPU_CHECK) $(ARGS)

# The quickstart from a built wheel and from this repository's URL, each in a new environment outside the checkout.
install-check: install-check-wheel install-check-git

install-check-%: $(INSTALLED)
	set -e; place=$$(mktemp -d); trap 'rm -rf $$place' EXIT; \
	$(BIN)/hatchling build --target wheel --directory $$place; cd $$place; \
	PYTHON=$(PYTHON) $(CURDIR)/tests/install_check.sh $(if $(filter git,$*),git+file://$(CURDIR),*.whl --extras)

# The notebooks' tests over Colab's packages, with adaptgrit installed on top as a notebook does it. Its torch takes 5 GB.
colab-check:
	$(PYTHON) -m venv $(COLAB)
	$(COLAB)/bin/pip install --quiet --requirement tests/colab-packages.txt
	$(COLAB)/bin/pip install --quiet ".[documents,serve]" $$(grep ^torch== tests/colab-packages.txt)
	$(COLAB)/bin/pytest -q tests/test_notebooks.py

# The oldest transformers that is supported, to be found before the pinned one. Its Hub client lacks
# the pytest plugin that the pinned client declares, so test-all loads no plugin by itself.
$(OLDEST): | $(INSTALLED)
	$(BIN)/pip install --quiet --target $@ transformers==5.17.0 huggingface_hub==1.33.0

$(INSTALLED)-all: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev-all]"
	touch $@

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
