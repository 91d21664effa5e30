PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Tests start hundreds of interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-gpu test-projects test-torch lint installs bench soak

demo: $(VENV)/.examples
	@# This script has a fault, so the verdict that is expected is the exit code 1.
	$(BIN)/fabricore compare docs/examples/mean_of_means.py; test $$? = 1
	$(BIN)/python docs/examples/same_run.py
	$(BIN)/python docs/examples/digits.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not gpu and not projects and not slow" $(ARGS)

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "slow and not gpu" $(ARGS)

# Apart from the others, because a process that has used CUDA cannot fork ranks. It installs nothing, since a machine
# with a GPU has a torch of its own and may have no network. The plugins are named so that this checkout need not be
# installed either.
test-gpu:
	$(PYTHON) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'This torch sees no GPU.')"
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTHON) -m pytest -p fabricore.testing.plugin -p pytest_timeout -p xdist.plugin \
		-W default -m gpu -n 2 --session-timeout 420 $(ARGS)

# litgpt's pins contradict those of transformers, and it needs no more here than this.
test-projects: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet "jsonargparse[signatures]>=4.37,<=4.41"
	$(BIN)/python -m pip install --quiet --no-deps litgpt==0.5.13
	$(BIN)/python -m pytest -m projects $(ARGS)

# PyTorch's own tests of a backend. They use much that it has deprecated.
test-torch: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet expecttest
	$(BIN)/python -m pytest -W ignore tests/torch_suite.py $(ARGS)
	@# Its tests of subgroups skip on fewer ranks.
	WORLD_SIZE=8 $(BIN)/python -m pytest -W ignore tests/torch_suite.py -k "group and not full_group" $(ARGS)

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
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable ".[$*]"
	@# litdata asks for torchvision and works without it. That build fails to import beside a CPU build of torch.
	$(BIN)/python -m pip uninstall --quiet --yes torchvision 2>/dev/null
	@# pip would compile on one core. Some packages ship files that are not valid Python.
	$(BIN)/python -W ignore -m compileall -qq -j 0 $(VENV)/lib || true
	touch $@
