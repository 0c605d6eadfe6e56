PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# A command to run Ray and several ranks under, such as .ci/loopback-only.
ISOLATED ?=

# Many tests start Python, which would compile Stoker each time.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-integration test-versions test-portable test-gpu soak lint docs bench bench-gpu

demo: $(VENV)/.dev
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 -m 'not slow' $(ARGS)

test-slow: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 -m slow $(ARGS)

test-integration: $(VENV)/.dev $(VENV)/.integration
	$(ISOLATED) $(BIN)/pytest -q -n 2 --dist loadfile tests/integration $(ARGS)

test-versions:
	tests/versions $(ARGS)

# As on macOS and Windows. Each worker imports torch anew, so this takes hours on two cores.
# With bounds checks, each would also compile the kernels anew.
test-portable: $(VENV)/.dev
	NUMBA_BOUNDSCHECK=0 STOKER_WITHOUT_LINUX=1 STOKER_TEST_START_METHOD=spawn \
	    $(BIN)/pytest -q -n auto --timeout 1800 $(ARGS)

test-gpu: $(VENV)/.dev
	$(BIN)/python -c 'import torch; exit(None if torch.cuda.is_available() else "no CUDA device")'
	$(BIN)/pytest -q -m gpu $(ARGS)

soak: $(VENV)/.dev
	$(BIN)/pytest -q -s tests/soak $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# mkdocstrings formats signatures with the ruff that it finds on the path.
docs: $(VENV)/.docs
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build --strict

bench: $(VENV)/.dev $(VENV)/.bench
	$(ISOLATED) $(BIN)/python -m benchmarks $(ARGS)

bench-gpu: $(VENV)/.dev
	$(BIN)/python -m benchmarks.gpu $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
