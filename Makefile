PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The editable install links each file, so it is redone when a folder gains or loses one.
PACKAGE_FOLDERS := app app/sample core ensembling reports search

.PHONY: install demo test lint format

install: $(VENV)/linked

demo: install
	$(BIN)/tunesemble demo

test: install
	$(BIN)/pytest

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
