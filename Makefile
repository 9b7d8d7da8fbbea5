# Each target creates the environment that it needs. ARGS goes to the program that it runs.
PYTHON ?= python3
VENV ?= .venv
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/lowprec_optim

BIN := $(VENV)/bin
XLA := PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 $(CACHE)/xla/bin/python
BENCH := PATH="$(CACHE)/bench/bin:$$PATH" $(CACHE)/bench/bin/python
PYTEST := -m pytest -q -n 2
ON_ANY_TARGET := $(patsubst %,tests/test_%.py,codec numerics scales weights)
CORE := $(ON_ANY_TARGET) $(patsubst %,tests/test_%.py,files kernels load_errors options parity resume)

.PHONY: demo demo-xla test test-triton test-xla lint test-wheel bench bench-xla quality xla-env bench-env

demo: $(VENV)/.ready
	$(BIN)/python -m examples.demo $(ARGS)

demo-xla: xla-env
	$(XLA) -m examples.demo --device xla $(ARGS)

test: $(VENV)/.ready
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) --dist loadfile $(ARGS)

# The generic tests on the GPU kernel, in Triton's interpreter.
test-triton: $(VENV)/.ready
	OMP_NUM_THREADS=1 TRITON_INTERPRET=1 TEST_TARGETS=triton:cpu \
		$(BIN)/python $(PYTEST) -k triton -m "not long" tests/test_triton.py $(CORE) $(ARGS)

# XLA itself, then the core on the oldest torch.
test-xla: xla-env
	OMP_NUM_THREADS=1 TEST_TARGETS=torch:xla $(XLA) $(PYTEST) tests/xla $(ON_ANY_TARGET) $(ARGS)
	OMP_NUM_THREADS=1 $(XLA) $(PYTEST) tests/test_triton.py $(CORE) $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test-wheel: $(VENV)/.ready
	bash .ci/wheel $(BIN)/python

bench: bench-env
	$(BENCH) -m benchmarks.speed $(ARGS)

bench-xla: xla-env
	$(XLA) -m benchmarks.speed --device xla --optimizers AdamW Adafactor $(ARGS)

quality: bench-env
	$(BENCH) -m benchmarks.accuracy
	$(BENCH) -m benchmarks.quality $(ARGS)

$(VENV)/.ready: requirements-dev.txt pyproject.toml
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
