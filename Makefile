PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint installs bench soak

demo: $(VENV)/.examples
	$(BIN)/python docs/examples/digits.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mkdocs build --strict --quiet

installs: $(VENV)/.dev
	$(BIN)/python tests/installs.py

bench: $(VENV)/.dev
	$(BIN)/python tests/benchmarks/run.py $(ARGS)

soak: $(VENV)/.dev
	$(BIN)/python tests/soak.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each set of extras.
$(VENV)/.examples $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
