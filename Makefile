PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The editable install links each file, so it is redone when a folder gains or loses one.
PACKAGE_FOLDERS := app app/sample core ensembling reports search
STUDY := examples/cs224n.yaml
MINILM := sentence-transformers/all-MiniLM-L6-v2

.PHONY: install demo test bench lint format

install: $(VENV)/linked

demo: install
	$(BIN)/tunesemble demo

test: install
	$(BIN)/pytest

# Needs the course's files in examples/data, and about 35 minutes of a quiet machine.
bench: install build/peer/bin/python
	$(BIN)/python benchmarks/throughput.py $(STUDY) --encoder $(MINILM) --steps 0 --rows 200 \
		--set recipe.epochs=1 --set recipe.max_rows=960 --set split.dev=600
	$(BIN)/python benchmarks/throughput.py $(STUDY) --encoder google-bert/bert-base-uncased --steps 24 --rows 150
	$(BIN)/python benchmarks/throughput.py $(STUDY) --encoder $(MINILM) --steps 12 --rows 200 \
		--peers default_transformers --label "MiniLM beside default transformers"
	$(BIN)/python benchmarks/commands.py $(STUDY)
	$(BIN)/python benchmarks/time_to_score.py $(STUDY) --seconds 180 --autogluon build/peer/bin/python

# AutoGluon needs an older pandas, so it has an environment of its own.
build/peer/bin/python:
	$(PYTHON) -m venv build/peer
	build/peer/bin/pip install --quiet autogluon.core==1.6.3
	build/peer/bin/pip install --quiet --no-deps --editable .

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p tunesemble

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

$(VENV)/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) --editable '.[dev]' --config-settings editable_mode=strict
	touch $@

$(VENV)/linked: $(VENV)/installed $(PACKAGE_FOLDERS)
	$(PIP) --no-deps --editable . --config-settings editable_mode=strict
	touch $@
