# Each target creates the environment that it needs. ARGS goes to the program that it runs.
PYTHON ?= python3
VENV ?= .venv
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/lowprec_optim

# Without bytecode, every process would compile torch's sources again.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
XLA := PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 $(CACHE)/xla/bin/python
BENCH := PATH="$(CACHE)/bench/bin:$$PATH" $(CACHE)/bench/bin/python
NEWEST := $(CACHE)/newest/bin/python
PYTEST := -m pytest -q -n 2
ON_ANY_TARGET := $(patsubst %,tests/formats/test_%.py,codec numerics scales weights int4)
# What the core tests leave out: it needs more packages, starts many processes, or is test-xla's.
NOT_CORE := xla distributed cli integrations report/history report/inspect \
	test_examples.py test_notebooks.py engine/test_backward_conflicts.py
# A few cases of each test. `SAMPLE=` runs them all.
SAMPLE ?= --sample
CORE_TESTS := $(PYTEST) --dist worksteal $(SAMPLE) -m "not long" $(NOT_CORE:%=--ignore=tests/%)

.PHONY: demo demo-xla test test-triton test-xla test-oldest test-newest test-peers lint
.PHONY: test-wheel test-pins bench bench-xla gpu-report quality env xla-env bench-env

demo: $(VENV)/.demo-ready
	$(BIN)/python -m examples.demo $(ARGS)

demo-xla: xla-env
	$(XLA) -m examples.demo --device xla $(ARGS)

test: $(VENV)/.ready
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) --dist loadfile $(ARGS)

# Every test that takes `target`, on the GPU kernel, in Triton's interpreter.
test-triton: $(VENV)/.ready
	OMP_NUM_THREADS=1 TRITON_INTERPRET=1 TEST_TARGETS=triton:cpu \
		$(BIN)/python $(PYTEST) --dist worksteal $(SAMPLE) -k triton -m "not long" $(ARGS)

test-xla: xla-env
	OMP_NUM_THREADS=1 TEST_TARGETS=torch:xla \
		$(XLA) $(PYTEST) --dist worksteal $(SAMPLE) tests/xla $(ON_ANY_TARGET) $(ARGS)

# The XLA environment has the oldest torch that we support.
test-oldest: xla-env
	OMP_NUM_THREADS=1 $(XLA) $(CORE_TESTS) $(ARGS)

# The same packages, but with the latest torch, which is a download of gigabytes.
test-newest: $(VENV)/.ready
	test -x $(NEWEST) || $(BIN)/uv venv -q --python $(BIN)/python $(CACHE)/newest
	grep -v ^torch tests/xla/requirements.txt | \
		$(BIN)/uv pip install -q --python $(NEWEST) --upgrade-package torch torch -r -
	$(NEWEST) -c "import torch; print('torch', torch.__version__)"
	OMP_NUM_THREADS=1 $(NEWEST) $(CORE_TESTS) $(ARGS)

# Against bitsandbytes, torchao, DeepSpeed, TRL and the other large packages.
test-peers: bench-env
	$(BENCH) -m pip install -q -r tests/peers/requirements.txt
	$(BENCH) -m pip install -q --no-deps -r tests/peers/requirements-no-deps.txt
	OMP_NUM_THREADS=1 $(BENCH) $(PYTEST) --dist loadfile tests/peers $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test-wheel: $(VENV)/.ready
	bash .ci/wheel $(BIN)/python $(abspath $(CACHE))/wheel

test-pins: $(VENV)/.ready
	bash .ci/pins $(BIN)/uv

bench: bench-env
	$(BENCH) -m benchmarks.speed $(ARGS)

# Installs nothing: run it with the Python that has your GPU's torch.
gpu-report:
	$(PYTHON) -m benchmarks.gpu_report $(ARGS)

bench-xla: xla-env
	$(XLA) -m benchmarks.speed --device xla --optimizers AdamW Adafactor $(ARGS)

quality: bench-env
	$(BENCH) -m benchmarks.accuracy
	$(BENCH) -m benchmarks.quality $(ARGS)

env: $(VENV)/.ready

$(VENV)/.demo-ready: requirements.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -r requirements.txt
	touch $@

$(VENV)/.ready: requirements.txt requirements-dev.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -r requirements-dev.txt -e .
	touch $@

# These two are large, so checkouts share them.
xla-env:
	test -x $(CACHE)/xla/bin/python || $(PYTHON) -m venv $(CACHE)/xla
	$(CACHE)/xla/bin/python -m pip install -q --no-compile -r tests/xla/requirements.txt

bench-env:
	test -x $(CACHE)/bench/bin/python || $(PYTHON) -m venv $(CACHE)/bench
	$(CACHE)/bench/bin/python -m pip install -q -r benchmarks/requirements.txt
