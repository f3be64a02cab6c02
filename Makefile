PYTHON ?= python3
VENV ?= .venv
SUITE_VENV ?= .venv-suite
APPLICATIONS_VENV ?= .venv-applications
BIN = $(VENV)/bin
# An idle worker takes tests from a busy one, since the longest come last.
PARALLEL = -n auto --dist worksteal

.PHONY: demo test test-all test-pytorch lint applications benchmark benchmark-compile benchmark-tuning benchmark-language benchmark-pytorch benchmark-web

demo: $(VENV)/.dev
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q $(PARALLEL) -m "not slow" $(ARGS)

test-all: $(VENV)/.dev-pytorch
	$(BIN)/python -m pytest -q $(PARALLEL) $(ARGS)

# One process, because each would spend seconds on importing PyTorch.
test-pytorch: $(VENV)/.dev-pytorch
	$(BIN)/python -m pytest -q tests/pytorch $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The applications have their own environment, and fetch models, so CI does not run them.
applications: $(APPLICATIONS_VENV)/.applications
	$(APPLICATIONS_VENV)/bin/python applications/run.py $(ARGS)

# Exporting the suite needs PyTorch, so it has an environment of its own.
benchmark: $(SUITE_VENV)/.suite
	$(SUITE_VENV)/bin/python benchmarks/run.py $(ARGS)

benchmark-compile: $(SUITE_VENV)/.suite
	$(SUITE_VENV)/bin/python benchmarks/compile_time.py --against 5b0aee6 $(ARGS)

benchmark-tuning: $(SUITE_VENV)/.suite
	$(SUITE_VENV)/bin/python benchmarks/tuning.py $(ARGS)

# It needs Node and npm, and installs onnxruntime-web in the user's cache.
benchmark-web: $(SUITE_VENV)/.suite
	$(SUITE_VENV)/bin/python benchmarks/web.py $(ARGS)

benchmark-pytorch: $(SUITE_VENV)/.suite
	$(SUITE_VENV)/bin/python benchmarks/pytorch.py $(ARGS)

# Installing its peers compiles llama.cpp for this CPU, which takes some minutes.
# Without these flags, gcc 12 drops the stores that configure AMX, and llama.cpp dies of an illegal instruction.
benchmark-language: export CXXFLAGS += -fno-dse -fno-tree-dse
benchmark-language: $(SUITE_VENV)/.language
	$(SUITE_VENV)/bin/python benchmarks/language.py $(ARGS)

# The stamp file is named after the extra that it installs.
$(VENV)/.dev $(VENV)/.dev-pytorch $(SUITE_VENV)/.suite $(SUITE_VENV)/.language: pyproject.toml
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q -e ".[$(subst .,,$(@F))]"
	touch $@

$(APPLICATIONS_VENV)/.applications: pyproject.toml applications/requirements.txt
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q --prefer-binary -e ".[onnxruntime]" -r applications/requirements.txt
	touch $@
