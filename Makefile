# Any Python will do here: it only installs uv, which finds or fetches the one in .python-version.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
UV := build/uv/bin/uv
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --constraint constraints.txt
EDITABLE := --editable '.[dev]' --config-settings-package tunesemble:editable_mode=strict
# The editable install links each file, so it is redone when a folder gains or loses one.
PACKAGE_FOLDERS := $(shell find app core ensembling reports search -type d -not -name __pycache__)
# A file's tests stay on one worker with its servers, and files start in the order that conftest.py gives.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
STUDY := examples/cs224n.yaml
HEAVY_MODULES := matplotlib.figure, mlflow.pyfunc, mlflow.store.tracking.sqlalchemy_store, optuna, \
	pandas, pyarrow.parquet, ray.dashboard.agent, ray.dashboard.head, ray.tune, scipy.stats, sympy, torch, typer
MINILM := sentence-transformers/all-MiniLM-L6-v2
SUITE ?= examples/data/suite
SUITE_SETS ?= banking banking-10 emotion:macro_f1 emotion-300:macro_f1 irony:macro_f1
SUITE_AUTO_SETS ?= banking banking-10 emotion:macro_f1
# AutoGluon MultiModal needs a scikit-image that has no build for 3.14.
AUTOGLUON_PYTHON ?= 3.13
# Without cached bytecode, each of a search's processes would spend most of its start compiling libraries.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-quick check-deploy check-hosts bench bench-suite lint format constraints

install: $(VENV)/linked $(VENV)/compiled

demo: install
	$(BIN)/tunesemble demo

test: install
	$(PYTEST)

test-quick: install
	$(PYTEST) -m 'not slow'

# The AWS launcher against an imitation of AWS, and the deployment files against their schemas.
check-deploy: export PYTHONPATH := $(CURDIR)/build/deploy-tools
check-deploy: install build/deploy-tools/installed
	$(BIN)/python build/deploy-tools/bin/cfn-lint deploy/aws.yaml
	$(BIN)/python tests/deploy/kubernetes_schema.py
	$(BIN)/python tests/deploy/aws_launcher.py

build/deploy-tools/installed: constraints.txt | $(VENV)/pyvenv.cfg
	$(INSTALL) --target $(@D) 'moto[cloudformation,ec2]' flask flask-cors cfn-lint kubernetes-validate
	touch $@

# A search across hosts that fail. Needs Linux with user namespaces, iproute2, and about five minutes.
check-hosts: install
	.ci/install-s3-server
	$(BIN)/python tests/deploy/multi_host.py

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
build/peer/bin/python: | $(UV)
	$(UV) venv --quiet build/peer
	$(UV) pip install --quiet --python $@ autogluon.core==1.6.3
	$(UV) pip install --quiet --python $@ --no-deps --editable .

# Needs a folder for each set in $(SUITE), and about three hours of a quiet machine.
bench-suite: install build/setfit/compiled build/autogluon/compiled
	$(BIN)/python benchmarks/suite.py $(SUITE) --sets $(SUITE_SETS) --refit \
		--stages baselines product setfit autogluon quarter
	$(BIN)/python benchmarks/suite.py $(SUITE) --sets $(SUITE_AUTO_SETS) --refit \
		--stages product table --encoder auto --seconds 1200

# The import caches a peer's bytecode, which would otherwise be compiled in its measured time.
build/setfit/compiled: | $(UV)
	$(UV) venv --quiet --clear $(@D)
	$(UV) pip install --quiet --python $(@D)/bin/python setfit==1.2.0
	$(@D)/bin/python -c 'import setfit'
	touch $@

build/autogluon/compiled: | $(UV)
	$(UV) venv --quiet --clear --python $(AUTOGLUON_PYTHON) $(@D)
	$(UV) pip install --quiet --python $(@D)/bin/python autogluon.multimodal==1.6.3
	$(@D)/bin/python -c 'import autogluon.multimodal'
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p tunesemble

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Moves every library to its newest release that the others allow.
constraints: | $(UV)
	$(UV) pip compile --quiet pyproject.toml --extra dev --upgrade --no-header --no-annotate \
		--python-version $$(cat .python-version) --output-file constraints.txt

$(UV):
	$(PYTHON) -m venv build/uv
	build/uv/bin/pip install --quiet uv==0.14.0

$(VENV)/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear $(VENV)

$(VENV)/linked: $(VENV)/pyvenv.cfg pyproject.toml constraints.txt $(PACKAGE_FOLDERS) | $(UV)
	$(INSTALL) $(EDITABLE) --reinstall-package tunesemble
	touch $@

# Importing what the commands need caches its bytecode, in far less time than compiling every library takes.
$(VENV)/compiled: $(VENV)/pyvenv.cfg constraints.txt | $(VENV)/linked
	MLFLOW_DISABLE_TELEMETRY=true $(BIN)/python -c 'import $(HEAVY_MODULES)'
	touch $@
