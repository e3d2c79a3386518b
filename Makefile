PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COMPAT ?= .compat
LEAVE_OUT ?= @tests/slow.args
REPORT ?= build/gpu-check

.PHONY: bench bench-layers bench-sweep compat gpu-check demo test test-all lint oldest-nvrtc nvcc-check browser-check generated

# Generates the router, runs it forward and backward, and says what came out.
demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

# NVIDIA has wheels of the oldest NVRTC for x86-64 only.
test: lint $(if $(filter x86_64,$(shell uname -m)),oldest-nvrtc)
	$(BIN)/opgen generate specs -o generated --check
	$(BIN)/pytest --numprocesses auto $(LEAVE_OUT)

# Adds the slow tests that mostly repeat quicker ones.
test-all:
	$(MAKE) test LEAVE_OUT=

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

oldest-nvrtc: $(VENV)/.dev $(VENV)/nvrtc-12.1
	$(BIN)/python tests/oldest_nvrtc.py $(VENV)/nvrtc-12.1

# Builds the C launchers and their example with NVIDIA's own compiler, and runs their launches in the simulator.
nvcc-check: $(VENV)/.dev $(VENV)/nvcc
	OPGEN_TEST_NVCC=$(abspath $(VENV))/nvcc/nvidia/cu13/bin/nvcc $(BIN)/pytest tests/packages/test_launchers.py

# Drives the page of `opgen show --html` in the Chromium on PATH.
browser-check: $(VENV)/.dev $(VENV)/browser
	PYTHONPATH=$(VENV)/browser $(BIN)/pytest tests/inspection/test_page_in_chromium.py

# Run this after a change to specs/ or to the compiler, and commit the result.
generated: $(VENV)/.demo
	$(BIN)/opgen generate specs -o generated

# Measures the library, and rewrites the tables and the plots in docs/performance.md.
bench: bench-sweep $(VENV)/.dev $(VENV)/peers
	PYTHONPATH=$(VENV)/peers $(BIN)/python benchmarks/run.py --host --layers --docs docs/performance.md

# Rewrites only the heat map of estimated times, and its table.
bench-sweep: $(VENV)/.dev
	$(BIN)/python benchmarks/sweep.py --docs docs/performance.md

# Rewrites only the table of whole layers.
bench-layers: $(VENV)/.dev $(VENV)/peers
	PYTHONPATH=$(VENV)/peers $(BIN)/python benchmarks/memory.py --docs docs/performance.md

# Runs the framework tests with the oldest and the newest releases, which it installs under COMPAT. ONLY=newest picks.
compat:
	$(PYTHON) tests/compat $(COMPAT) $(ONLY)

# Needs a GPU, and installs nothing. With no PYTHON given it takes the venv of `make test`, if there is one.
gpu-check:
	@$(if $(and $(filter file,$(origin PYTHON)),$(wildcard $(VENV)/.dev)),$(BIN)/python,$(PYTHON)) \
		benchmarks/gpu_check.py --out $(REPORT)

# The peers stay off the tests' import path.
$(VENV)/peers: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ triton==3.9.0 liger-kernel==0.8.7

$(VENV)/nvrtc-12.1: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ nvidia-cuda-nvrtc-cu12==12.1.105

$(VENV)/browser: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --target $@ playwright

# nvcc and CMake look for the toolkit's layout, which the wheels lack.
$(VENV)/nvcc: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --target $@ \
		$(foreach part,cuda-nvcc cuda-runtime cuda-crt cuda-cccl nvvm,'nvidia-$(part)==13.0.*')
	ln -s lib $@/nvidia/cu13/lib64
	ln -s libcudart.so.13 $@/nvidia/cu13/lib/libcudart.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# CuPy and NVRTC have wheels for few platforms, and none for macOS. The simulator needs neither.
$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	$(BIN)/python -m pip install --quiet --editable ".[nvrtc]" 2> $(VENV)/nvrtc.log \
		|| echo "Going on without CuPy, which could not be installed: see $(VENV)/nvrtc.log."
	touch $@

# PyTorch goes first, so that no other package's range picks its release.
$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.demo
