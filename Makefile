PYTHON ?= python3
MAIN := .envs/main/bin

# Tests never look for a TPU, and so never ask a cloud's metadata server about one.
export PJRT_DEVICE := CPU
# Test processes outnumber the cores, and OpenMP's idle threads would spin on them.
test quick test-main test-xla test-cerebras: export OMP_NUM_THREADS := 1

.PHONY: demo envs test quick bench lint test-main test-xla test-cerebras test-vendors

demo:  ## train side by side on the backends available
	@$(PYTHON) tools/envs.py demo
	@.envs/demo/bin/python tools/demo.py

envs:  ## build .envs/main, .envs/xla and .envs/cerebras
	@$(PYTHON) tools/envs.py main xla cerebras

test: envs  ## everything that CI runs
	@$(MAKE) --no-print-directory lint
	@$(MAKE) --no-print-directory --jobs=2 --keep-going --output-sync=target test-main test-vendors

quick:  ## about a minute: the checks, and the tests that need one process
	@$(PYTHON) tools/envs.py main
	@$(MAKE) --no-print-directory lint
	$(MAIN)/pytest tests/core

bench: envs  ## speed and memory beside torch's; for another device, ARGS="--backend cuda"
	$(MAIN)/python -m benchmarks.speed $(ARGS)
ifndef ARGS
	.envs/xla/bin/python -m benchmarks.speed --backend xla
endif

lint:
	$(MAIN)/ruff check .
	$(MAIN)/ruff format --check .
	$(MAIN)/mypy
	$(MAIN)/lint-imports --no-cache

test-main:
	$(MAIN)/pytest tests --ignore tests/xla --ignore tests/cerebras

test-vendors:
	@$(MAKE) --no-print-directory --jobs=1 --keep-going test-xla test-cerebras

# Each vendor brings another torch, on which the core tests run again.
test-xla test-cerebras: test-%:
	@if [ -d .envs/$* ]; then .envs/$*/bin/pytest tests/core tests/fusion tests/$*; \
	else echo "LEFT OUT: the tests for $*, which has no environment here."; [ -z "$$CI" ]; fi
