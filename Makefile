PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Slurm's sockets need a short path, which the checkout may not have.
LAB ?= $(or $(TMPDIR),/tmp)/ddlbench-lab-$(shell id -u)
INSTALL = $(BIN)/python -m pip install --quiet --constraint environments/tested.txt
CHECK_PYTHON = $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ddlbench needs Python 3.11 or later; try make PYTHON=python3.11")'

# Each target installs only what it needs. A file in $(VENV) marks each part that is installed.
extra = $(addprefix $(VENV)/.extra-,$(1))
QUICKSTART = $(VENV)/.installed $(VENV)/.horovod

.PHONY: setup horovod study study-slurm lab test quick lint bench reference gpu-check
# Two installations into one environment must not overlap.
.NOTPARALLEL:

setup: $(QUICKSTART) $(call extra,lab dev deepspeed lightning transformers peft timm)
setup: $(call extra,tensorflow onnxruntime translation libsvm)

$(VENV)/.installed: pyproject.toml environments/tested.txt
	@$(CHECK_PYTHON)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.extra-%: $(VENV)/.installed
	$(INSTALL) --editable '.[$*]'
	touch $@

# A failed build says why, and is not tried again until `make horovod`.
$(VENV)/.horovod: $(VENV)/.installed environments/build_horovod.py
	$(BIN)/python environments/build_horovod.py --optional
	touch $@

# The tests of `backend: mpi` have a second build, so that all others run on the default one.
$(VENV)/.horovod-mpi: $(VENV)/.horovod
	$(BIN)/python environments/build_horovod.py --optional --mpi --target $(VENV)/horovod-mpi
	touch $@

horovod: $(VENV)/.installed
	$(BIN)/python environments/build_horovod.py

study: $(QUICKSTART)
	$(BIN)/ddlbench run quickstart --out results/quickstart

study-slurm: $(QUICKSTART)
	$(BIN)/python slurm/lab.py run $(LAB) -- $(BIN)/ddlbench run quickstart \
		--out results/quickstart-slurm --set site=$(LAB)/site.yaml workers_per_node=1

lab: $(QUICKSTART) $(call extra,lab)
	$(BIN)/jupyter lab notebooks/explore.ipynb

lint: $(call extra,dev)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests cover every extra.
test: setup $(VENV)/.horovod-mpi lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

quick: setup
	$(BIN)/pytest -m 'not slow'

bench: $(QUICKSTART) $(call extra,deepspeed lightning transformers peft tensorflow)
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/quickstart.py
	$(BIN)/python benchmarks/pipeline.py
	$(BIN)/python benchmarks/partitioner.py
	$(BIN)/python benchmarks/tensorflow_rate.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/hugging_face.py rate
	$(BIN)/python benchmarks/hugging_face.py memory
	$(BIN)/python benchmarks/export_rate.py
	$(BIN)/python benchmarks/scripts.py

# As root. SET changes study keys, as in SET=data_dir=/my/datasets.
reference: $(QUICKSTART) $(call extra,transformers)
	$(BIN)/python benchmarks/reference.py results/reference $(SET)

# Installs nothing: PYTHON needs only torch, torchvision and pytest. OPTIONS=--help lists the options.
# A site's modules may provide torch through PYTHONPATH, so that is kept.
gpu-check: export PYTHONPATH := $(CURDIR):$(CURDIR)/benchmarks$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check:
	@$(CHECK_PYTHON)
	@$(PYTHON) -m gpu_check $(OPTIONS)
