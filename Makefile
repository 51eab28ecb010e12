PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Slurm's sockets need a short path, which the checkout may not have.
LAB ?= $(or $(TMPDIR),/tmp)/ddlbench-lab-$(shell id -u)

.PHONY: setup horovod study study-slurm lab test quick lint bench reference gpu-check

setup: $(VENV)/.installed $(VENV)/.horovod

$(VENV)/.installed: pyproject.toml environments/tested.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ddlbench needs Python 3.11 or later; try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint environments/tested.txt --editable '.[lab,dev,deepspeed,lightning]'
	touch $@

# A failed build says why, and is not tried again until `make horovod`.
$(VENV)/.horovod: $(VENV)/.installed environments/build_horovod.py
	$(BIN)/python environments/build_horovod.py --optional
	touch $@

horovod: $(VENV)/.installed
	$(BIN)/python environments/build_horovod.py

study: setup
	$(BIN)/ddlbench run quickstart --out results/quickstart

study-slurm: setup
	$(BIN)/python slurm/lab.py run $(LAB) -- $(BIN)/ddlbench run quickstart \
		--out results/quickstart-slurm --set site=$(LAB)/site.yaml workers_per_node=1

lab: setup
	$(BIN)/jupyter lab notebooks/explore.ipynb

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile

quick: setup
	$(BIN)/pytest -m 'not slow'

bench: setup
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/quickstart.py
	$(BIN)/python benchmarks/pipeline.py
	$(BIN)/python benchmarks/partitioner.py
	$(BIN)/python benchmarks/scale.py

# As root. SET changes study keys, as in SET=data_dir=/my/datasets.
reference: setup
	$(BIN)/python benchmarks/reference.py results/reference $(SET)

# Installs nothing: PYTHON needs only torch, torchvision and pytest.
gpu-check:
	@$(PYTHON) -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch sees no GPU here")'
	PYTHONPATH="$(CURDIR)" $(PYTHON) -m pytest --confcutdir tests/device tests/device
	PYTHONPATH="$(CURDIR)" $(PYTHON) benchmarks/speed.py gpu
