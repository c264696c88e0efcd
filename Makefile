# Every target sets up what it needs in .venv. The native build itself is src/Makefile, which pip uses too.

PYTHON ?= python3
GPU_PYTHON ?= python3.12
VENV := .venv
BIN := $(VENV)/bin
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
NATIVE := $(MAKE) --no-print-directory -j$(JOBS) -f src/Makefile PYTHON=$(BIN)/python
CXX_SOURCES := $(shell find src tests benchmarks -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')

SANITIZERS := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
SANITIZED_SHIM = $(NATIVE) core DEVICE_RULES=tests/shim/build.mk BUILD=build/sanitized OUT=build/sanitized/shim \
    WERROR=-Werror SANITIZE='$(SANITIZERS)'
# Python needs the sanitizers' runtime loaded first, and leaks by design.
SANITIZED_PYTEST = LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0 $(BIN)/pytest -q --capture=sys

include src/gpu/cuda/nvcc.mk

export PYTHONPATH := $(CURDIR)
export TF_CPP_MIN_LOG_LEVEL ?= 2

.PHONY: all demo bench gpu-check gpu-stage gpu-floors test lint format test-python test-native test-cuda test-large shim clean
.PHONY: demo-pruning test-cudnn test-install
.NOTPARALLEL:

all: $(VENV)/has-runtime
	$(NATIVE) WERROR=$(WERROR)

demo: all $(VENV)/has-demo
	$(BIN)/python examples/digits.py

demo-pruning: all $(VENV)/has-demo
	$(BIN)/python examples/pruning.py

bench: all $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.models)

# These two use no .venv, since a machine with a GPU may have no network (docs/gpu.md).
gpu-check:
	$(PYTHON) -m tools.gpu_check $(ARGS)

gpu-stage:
	$(PYTHON) -m tools.gpu_check.stage --python $(GPU_PYTHON)

gpu-floors: all
	$(BIN)/python -m benchmarks.gpu.floors

test: WERROR := -Werror
test: lint test-native $(if $(HAS_NVCC),test-cuda) test-python
	$(if $(HAS_NVCC),,@echo "blocksparse: skipped test-cuda, which needs nvcc 12 or 13")

lint: $(VENV)/has-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(VENV)/has-test
	$(BIN)/ruff check --fix --select I
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_SOURCES)

test-python: all $(VENV)/has-test
	$(BIN)/pytest -q -n $(JOBS) --doctest-modules --doctest-glob='*.md' tests blocksparse README.md docs

# The core's tests again, under ASan and UBSan. Those of Winograd's error would take minutes, and cover no other code.
test-native: $(VENV)/has-test build/magic_test
	build/magic_test
	$(NATIVE) core NVCC= BUILD=build/sanitized OUT=build/sanitized WERROR=-Werror SANITIZE='$(SANITIZERS)'
	$(SANITIZED_PYTEST) -n $(JOBS) tests/core -k 'not long_sums' --core-library build/sanitized/libblocksparse_core.so

# The CUDA code without a GPU: what nvcc makes of it, and then what it computes on the shim, under the sanitizers.
test-cuda: $(VENV)/has-test build/fragments_test
	build/fragments_test
	$(NATIVE) core WERROR=-Werror
	$(BIN)/pytest -q -n $(JOBS) tests/cuda/check_machine_code.py
	$(SANITIZED_SHIM)
	$(SANITIZED_PYTEST) -n $(JOBS) tests/cuda --core-library build/sanitized/shim/libblocksparse_core.so

# The core with its CUDA code compiled for the host (tests/shim/README.md).
shim:
	$(NATIVE) core DEVICE_RULES=tests/shim/build.mk BUILD=build/shim OUT=build/shim WERROR=$(WERROR)

test-large: all $(VENV)/has-test build/magic_test
	build/magic_test --every-divisor
	$(BIN)/pytest -q -m large
	$(SANITIZED_SHIM)
	$(SANITIZED_PYTEST) -m large $(patsubst %,tests/cuda/test_%.py,edge_cases cudnn_values fuzz) \
	    --core-library build/sanitized/shim/libblocksparse_core.so

# Installs the package in every supported way, in environments of its own. Downloads two more TensorFlows.
test-install: $(VENV)/has-test
	$(BIN)/pytest -v --durations=0 tests/install/check_installs.py $(ARGS)

# The real cuDNN plans our graphs for a described H100. CUDNN_PACKAGES may name a folder that pip has filled already.
CUDNN_PACKAGES ?= build/cudnn
test-cudnn: $(VENV)/has-test | $(CUDNN_PACKAGES)
	$(NATIVE) core WERROR=$(WERROR)
	PYTHONPATH="$(abspath $(CUDNN_PACKAGES))" $(BIN)/pytest -q -m real_cudnn tests/cudnn

build/cudnn: | $(VENV)/has-test
	$(BIN)/python -m pip install --quiet --upgrade --target $@.part 'nvidia-cudnn-cu12==9.29.*'
	mv $@.part $@

build/magic_test: tests/native/magic_test.cc $(wildcard src/core/*.h) src/core/image_plan.cc
	@mkdir -p $(@D)
	$(CXX) -std=c++17 -O2 -Wall -Wextra -Werror -Isrc $< src/core/image_plan.cc \
	    -ffunction-sections -Wl,--gc-sections -o $@

# nvcc only passes this to the host's compiler, with the toolkit's headers that CuTe needs.
build/fragments_test: tests/cuda/fragments_test.cc tests/shim/fragments.h $(VENV)/has-cuda-test
	$(if $(HAS_NVCC),,$(error test-cuda needs nvcc 12 or 13))
	@mkdir -p $(@D)
	$(NVCC) -ccbin $(CXX) -std=c++17 -cudart none -Itests $< -o $@ \
	    -isystem $$(echo $(VENV)/lib/python3*/site-packages/cutlass_library/source/include)

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "blocksparse needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --group $*
	@touch $@

clean:
	rm -rf build dist blocksparse/_native *.egg-info
