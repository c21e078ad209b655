PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8000
# Whole files, since their tests share processes. Many wait on those, so three fill two cores.
# In order: a folder's fleet then starts once, and the files with a few slow tests are not last.
PYTEST_FLAGS ?= --numprocesses 3 --dist loadfile --no-loadscope-reorder

BIN := .venv/bin
# Many images forbid bytecode, and each process that a test starts would compile our source again.
PYTEST := CUDA_VISIBLE_DEVICES= PYTHONDONTWRITEBYTECODE= $(BIN)/pytest
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
INSTALL_INPUTS := pyproject.toml constraints.txt setup.py $(wildcard kernels/cpu/src/*)

.PHONY: run test test-real gpu-kit gpu-check lint clean

run: .venv/serving
	exec $(BIN)/batonkv serve $(MODEL) --port $(PORT) --prefill 1 --decode 1 --disaggregate always --sample-chat

# On the CPU: these tests start many nodes at once, and each would take most of a GPU.
test: .venv/testing
	$(BIN)/python tests/support/programs.py
	$(PYTEST) $(PYTEST_FLAGS)

test-real: .venv/testing
	$(BIN)/python tests/support/programs.py --real
	$(PYTEST) -m real

gpu-kit:
	$(PYTHON) tests/gpu/kit.py $(KIT)

# A kit without an environment means a machine without a network, whose own Python has torch.
GPU_PYTHON ?= $(if $(wildcard .venv/testing),,$(if $(wildcard build/gpu-kit),$(PYTHON)))
gpu-check: $(if $(GPU_PYTHON),,.venv/testing)
	$(or $(GPU_PYTHON),$(BIN)/python) tests/gpu/check.py $(if $(RESULTS),--out '$(RESULTS)') $(STAGES)

lint: .venv/testing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	.ci/mypy

clean:
	rm -rf .venv .tools build *.egg-info

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "batonkv needs Python 3.11 or later: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv

.venv/serving: $(INSTALL_INPUTS) | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/testing: $(INSTALL_INPUTS) | $(BIN)/python
	$(INSTALL) '.[test]'
	touch .venv/serving $@
