# Needs only Python 3.11 or later. Each target installs what it needs into VENV, at the pinned versions.
PYTHON ?= python3
VENV ?= .venv
PEERS_VENV ?= .venv-peers
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install --quiet --disable-pip-version-check
# Three workers fill two cores, as tests often wait. A file stays on one worker, to share its servers.
PYTEST = $(BIN)/python -m pytest -n 3 --dist loadfile --no-loadscope-reorder

.PHONY: help demo test test-long lint bench faults interop reference requirements test-setup

help:
	@echo "make demo          run the five agents of examples/support-desk (flags go in ARGS)"
	@echo "make test          run the tests (pytest's arguments go in ARGS)"
	@echo "make test-long     run the slow tests, which make test leaves out"
	@echo "make lint          check formatting, types and the order of imports"
	@echo "make bench         run the benchmark (measures and flags go in ARGS)"
	@echo "make faults        run the fault injection"
	@echo "make interop       run the agents against other people's servers and clients (needs npm)"
	@echo "make reference     write the settings' JSON Schema and tables of keys again"
	@echo "make requirements  pin the versions in requirements.txt again (needs uv)"

demo: $(VENV)/.runtime
	@exec $(BIN)/tiny-harness supervise examples/support-desk $(ARGS)

test: test-setup
	$(PYTEST) -m "not long" $(ARGS)

test-long: test-setup
	$(PYTEST) -m long $(ARGS)

# Under PYTHONDONTWRITEBYTECODE, every process that a test starts would compile the source again.
test-setup: $(VENV)/.development
	$(BIN)/python -m compileall -q src supervisor
	$(BIN)/python -m tests.support.programs

lint: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

bench: $(VENV)/.development $(PEERS_VENV)/.installed
	PEERS_VENV=$(PEERS_VENV) $(BIN)/python -m tests.benchmarks $(ARGS)

faults: $(VENV)/.development
	$(BIN)/python -m tests.faults $(ARGS)

interop: $(VENV)/.development
	$(BIN)/python -m tests.interop.counterparts
	$(BIN)/python -m pytest tests/interop $(ARGS)

reference: $(VENV)/.development
	$(BIN)/python -m tests.support.reference

requirements:
	uv pip compile pyproject.toml --all-extras --group dev --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file requirements.txt $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed. Name one with make PYTHON=python3.13")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml requirements.txt | $(BIN)/pip
	@echo "Installing tiny-harness into $(VENV). The first time takes a minute or two."
	$(PIP) --constraint requirements.txt --editable .
	@touch $@

$(VENV)/.development: $(VENV)/.runtime
	$(PIP) --requirement requirements.txt
	@touch $@

# The frameworks that the benchmark compares with stay out of our own environment.
$(PEERS_VENV)/.installed: tests/benchmarks/peers/requirements.txt | $(BIN)/pip
	$(BIN)/python -m venv $(PEERS_VENV)
	$(PEERS_VENV)/bin/python -m pip install --quiet --disable-pip-version-check --requirement $<
	@touch $@
