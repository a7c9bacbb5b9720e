.PHONY: demo test test-quick test-slow test-exhaustive emulate lint test-oldest-kernels demo-oldest-python benchmark gpu-report

MAKE_ENV := python3 scripts/make_env.py
EXTRAS := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo '[cuda]')
DEV := .venv-dev/bin
PARALLEL := --numprocesses=auto --maxprocesses=4 --dist=worksteal

demo: .venv/.installed
	.venv/bin/jaxinfer run quickstart

test: .venv-dev/.installed
	$(DEV)/pytest $(PARALLEL) -m 'not slow and not exhaustive'

test-quick: .venv-dev/.installed
	$(DEV)/pytest $(PARALLEL) -m quick

test-slow: .venv-dev/.installed
	$(DEV)/pytest $(PARALLEL) -m 'slow and not exhaustive'

test-exhaustive: .venv-dev/.installed .venv-jax-0.11/.installed
	$(DEV)/pytest $(PARALLEL) -m exhaustive
	.venv-jax-0.11/bin/pytest $(PARALLEL) tests/pallas_kernels tests/runner/test_h100_steps.py

emulate: .venv-dev/.installed
	$(DEV)/python -m scripts.gpu.emulate_model $(ARGS)

lint: .venv-dev/.installed
	$(DEV)/ruff check
	$(DEV)/ruff format --check
	$(DEV)/mypy
	$(DEV)/lint-imports

gpu-report: .venv-dev/.installed
	$(DEV)/python -m scripts.gpu.report

benchmark: .venv-dev/.installed
	$(DEV)/python -m scripts.benchmarks.peers
	$(DEV)/python -m scripts.benchmarks.start
	$(DEV)/python -m scripts.benchmarks.host
	$(DEV)/python -m scripts.benchmarks.many_prompts
	$(DEV)/python -m scripts.benchmarks.many_rows
	$(DEV)/python -m scripts.benchmarks.long_context
	$(DEV)/python -m scripts.benchmarks.deterministic
	$(DEV)/python -m scripts.benchmarks.extras
	$(DEV)/python -m scripts.benchmarks.logprob_gap
	$(DEV)/python -m scripts.benchmarks.sparse
	$(DEV)/python -m scripts.benchmarks.kv_cache
	$(DEV)/python -m scripts.benchmarks.quantized
	$(DEV)/python -m scripts.benchmarks.speculation
	$(DEV)/python -m scripts.benchmarks.server
	$(DEV)/python -m scripts.benchmarks.load_server
	$(DEV)/python -m scripts.benchmarks.refusals

# The oldest JAX that runs the kernels. `test-exhaustive` has the other cases.
test-oldest-kernels: .venv-jax-0.11/.installed
	.venv-jax-0.11/bin/pytest $(PARALLEL) tests/pallas_kernels -m 'not slow and not exhaustive' \
		-k '(heads or fp16 or fence) and not rtx5090'

# A plain install on the oldest Python, run away from the checkout.
demo-oldest-python:
	$(MAKE_ENV) .venv-3.11 --python 3.11 --reinstall-package jaxinfer .
	cd "$$(mktemp -d)" && "$(CURDIR)/.venv-3.11/bin/jaxinfer" run quickstart | tee log \
		&& grep -q '(3 stop)' log

.venv/.installed: pyproject.toml
	$(MAKE_ENV) .venv --editable '.$(EXTRAS)'

.venv-dev/.installed: pyproject.toml
	$(MAKE_ENV) .venv-dev --editable '.[eval,serve]' --group dev

.venv-jax-0.11/.installed: pyproject.toml
	$(MAKE_ENV) .venv-jax-0.11 --editable . --group kernel-test jax==0.11.2 jax-cuda13-plugin==0.11.2
