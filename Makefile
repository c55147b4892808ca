PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
# In collection order, so that the short unit tests come last and the workers finish together.
PYTEST_PARALLEL := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
TORCH_PIN := $(shell grep ^torch== locks/train.txt | cut -d+ -f1)
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/bin:$(PATH)
# Tests start hundreds of processes, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-unit test-install test-deploy test-stack test-playground lint redis locks

demo: .venv/installed
	$(BIN)/dien demo

test: .venv/installed-dev redis .tools/onnxruntime-gpu
	$(PYTEST_PARALLEL)

test-unit: .venv/installed-dev
	$(PYTEST_PARALLEL) tests/unit

test-install: .venv/installed-deploy redis
	$(BIN)/pytest -m install

test-deploy: .venv/installed-deploy redis
	@sh tests/deploy/install-tools.sh "$(CURDIR)/.tools/deploy"
	@$(MAKE) --no-print-directory --jobs 2 --output-sync --keep-going test-stack test-playground

# These two run in parallel. Spinning OpenMP threads in one would starve the other.
test-stack:
	$(BIN)/pytest -m deploy tests/deploy --ignore tests/deploy/playground

test-playground:
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -m deploy tests/deploy/playground

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

redis:
	@sh tests/install-redis.sh

# The images' lock files. Needs uv; UPGRADE=--upgrade updates the pins.
TORCH ?= --torch-backend cpu
LOCK = uv pip compile pyproject.toml --quiet --no-header --no-annotate --python-version $(PYTHON_VERSION) --python-platform x86_64-manylinux_2_28 --extra store $(UPGRADE)
locks:
	$(LOCK) --extra cpu --output-file locks/cpu.txt
	$(LOCK) --extra gpu --output-file locks/gpu.txt
	$(LOCK) --extra cpu --extra train $(TORCH) --constraints locks/cpu.txt --output-file locks/train.txt

# Installed outside .venv, whose CPU wheel it would overwrite. A test runs it against fake CUDA libraries.
.tools/onnxruntime-gpu: locks/gpu.txt | .venv/installed
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --upgrade --target $@ $$(grep ^onnxruntime-gpu== $<)
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[cpu,train]" $(TORCH_PIN)
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[cpu,train,dev]"
	touch $@

.venv/installed-deploy: .venv/installed-dev
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[cpu,train,dev,deploy]"
	touch $@
