# Each target makes the virtual environment that it needs. Choose the interpreter with `make PYTHON=python3.13 ...`.
PYTHON ?= python3
DEMO := .venv-demo
DEV := .venv
LOWEST := .venv-lowest
# Installing compiles the core, so it is done again when any source that may be compiled has changed.
CORE := setup.py asyncstreams/_build.py $(wildcard $(addprefix asyncstreams/,_core/*.py _calls/*.py _operators/*.py _state/*.py))
CORE += $(wildcard $(addprefix asyncstreams/,_codecs/copies.py _formats/*.py _broker/spool.py _broker/kafka/packing.py))
IN_MEMORY := $(addprefix tests/,api checkpoints controls event_time flow queries runtime simulation stores tables tenants values)
# The tests start hundreds of Python processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench chaos soak simulate clusters kafka-streams kafka-3.9 registry lowest

demo: $(DEMO)/.installed
	$(DEMO)/bin/asyncstreams run docs/examples/demo.py:topology --input docs/examples/tickets.jsonl --key customer

test: lint
	$(DEV)/bin/pytest -q -n 4
	$(DEV)/bin/pytest -q -n 2 --plain -m 'not kafka and not slow' $(IN_MEMORY)

lint: $(DEV)/.installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

# The rest take longer than CI allows. ARGS passes options on; each takes --help.
bench: $(DEV)/.installed
	$(DEV)/bin/python -m benchmarks $(ARGS)

chaos: $(DEV)/.installed
	$(DEV)/bin/python -m tests.chaos $(ARGS)

soak: $(DEV)/.installed
	$(DEV)/bin/python -m tests.soak $(ARGS)

simulate: $(DEV)/.installed
	$(DEV)/bin/python -m tests.simulation $(ARGS)

clusters: $(DEV)/.installed
	$(DEV)/bin/pytest -q -m slow $(ARGS)

kafka-streams: $(DEV)/.installed
	$(DEV)/bin/python -m tests.kafka_streams $(ARGS)

kafka-3.9: $(DEV)/.installed
	KAFKA_VERSION=3.9.2 $(DEV)/bin/pytest -q -n 3 -m "kafka and not slow" $(ARGS)

registry: $(DEV)/.installed
	TEST_REAL_REGISTRY=1 $(DEV)/bin/pytest -q tests/serdes/test_registry_contract.py $(ARGS)

lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest -q -n 4 $(ARGS)

$(LOWEST)/constraints.txt: pyproject.toml
	mkdir -p $(LOWEST)
	$(PYTHON) -m tests.lowest > $@.partial
	mv $@.partial $@

$(DEMO)/.installed: EXTRAS :=
$(DEV)/.installed $(LOWEST)/.installed: EXTRAS := [dev]
$(LOWEST)/.installed: CONSTRAINTS := --constraint $(LOWEST)/constraints.txt
$(LOWEST)/.installed: $(LOWEST)/constraints.txt
%/.installed: pyproject.toml $(CORE)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet --no-compile --disable-pip-version-check $(CONSTRAINTS) --editable '.$(EXTRAS)'
	@touch $@
