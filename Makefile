# Every target sets up what it needs in .venv. The native build itself is src/Makefile, which pip uses too.

PYTHON ?= python3
GPU_PYTHON ?= python3.12
VENV := .venv
BIN := $(VENV)/bin
JOBS ?= $(shell nproc)
NATIVE := $(MAKE) --no-print-directory $(if $(SHARE_JOBS),,-j$(JOBS)) -f src/Makefile PYTHON=$(BIN)/python
CXX_SOURCES := $(shell find src tests benchmarks examples -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')

SANITIZERS := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
BEST_ISA := $(if $(shell grep -sw avx512vl /proc/cpuinfo),avx512,$(if $(shell grep -sw avx2 /proc/cpuinfo),avx2,baseline))
ON_SHIM := DEVICE_RULES=tests/shim/build.mk ONLY_ISA=$(BEST_ISA)
# The one sanitized build. It holds the GPU's code on the shim, and the CPU's for the instruction set that users of this
# machine run. The others are tested in the plain build, on arrays that end at an unmapped page.
SANITIZED := $(ON_SHIM) BUILD=build/sanitized OUT=build/sanitized WERROR=-Werror SANITIZE='$(SANITIZERS)'
# In continuous integration nothing may be left out.
SKIP_OPTIONS := $(if $(CI),--forbid-skips)
IN_PARALLEL := -n $(JOBS) --dist worksteal
# The tests' processes fill every core, so a pool whose idle threads spin would only hold up the others.
PYTEST := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q
# Python needs the sanitizers' runtime loaded first, leaks by design, and allocates too often to record long stacks.
SANITIZED_PYTEST = LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0:malloc_context_size=3 \
    $(PYTEST) --capture=sys --core-library build/sanitized/libblocksparse_core.so

include src/gpu/cuda/nvcc.mk

export PYTHONPATH := $(CURDIR)
export TF_CPP_MIN_LOG_LEVEL ?= 2

.PHONY: all demo bench gpu-check gpu-stage gpu-floors test lint format test-python test-native test-cuda test-large shim clean
.PHONY: test-emulated test-deploy test-oldest-keras demo-pruning demo-resnet demo-compress test-cudnn test-install test-gpu-versions test-builds sanitized early-objects early-sanitized cpu-only oldest-gpu
# Targets take turns, and each uses every core. Only those of test-builds run side by side.
ifndef SHARE_JOBS
.NOTPARALLEL:
endif

all: $(VENV)/has-runtime
	+$(NATIVE) WERROR=$(WERROR)

demo: all $(VENV)/has-demo
	$(BIN)/python examples/digits.py

demo-pruning: all $(VENV)/has-demo
	$(BIN)/python examples/pruning.py

# Downloads the pretrained weights, 100 MB.
demo-resnet: all $(VENV)/has-hub
	$(BIN)/python examples/resnet50.py

# Downloads the same weights. PHOTOS names a folder with a few hundred photos.
demo-compress: $(if $(PHOTOS),all $(VENV)/has-hub $(VENV)/has-onnx)
	$(if $(PHOTOS),,$(error name a folder with a few hundred photos: make demo-compress PHOTOS=folder))
	$(BIN)/python examples/compress.py "$(PHOTOS:~/%=$(HOME)/%)" $(ARGS)

bench: all $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.models && $(BIN)/python -m benchmarks.pytorch)

# It uses no .venv, since a machine with a GPU may have no network (docs/guides/gpu.md).
gpu-check:
	$(PYTHON) -m tools.gpu_check $(ARGS)

gpu-stage: $(VENV)/has-hub
	$(BIN)/python -m tools.gpu_check.stage --python $(GPU_PYTHON)

gpu-floors: $(VENV)/has-runtime $(VENV)/has-cuda-test shim
	$(if $(HAS_NVCC),,$(error gpu-floors needs nvcc 12 or 13))
	$(NATIVE) core CUDA_ARCHS=90 OUT=build/floors
	$(BIN)/python -m tools.gpu_floors --shim build/shim/libblocksparse_core.so \
	    --compiled build/floors/libblocksparse_core.so $(ARGS)

# Tests of the CUDA code run on the shim, and those that need a real GPU are left to gpu-check.
test: WERROR := -Werror
test: test-builds test-native test-emulated $(if $(HAS_NVCC),test-cuda) test-deploy test-python test-oldest-keras
	$(if $(HAS_NVCC),,@echo "blocksparse: skipped test-cuda, which needs nvcc 12 or 13"$(if $(CI),; false))

# The linters and all that the tests need, as one pool of jobs, so that no core waits for pip or for a link.
test-builds: $(BIN)/python
	$(MAKE) --no-print-directory -j$(JOBS) --output-sync=line SHARE_JOBS=1 WERROR=-Werror \
	    $(VENV)/has-runtime early-objects early-sanitized all sanitized lint build/magic_test \
	    $(if $(HAS_NVCC),build/fragments_test oldest-gpu cpu-only)

ifdef SHARE_JOBS
# One pip at a time, and one make at a time for each object.
$(VENV)/has-runtime: | $(VENV)/has-test
$(VENV)/has-cuda-test: | $(VENV)/has-runtime
all oldest-gpu: early-objects
sanitized: early-sanitized
cpu-only: all
endif

early-objects:
	+$(NATIVE) objects WERROR=-Werror

early-sanitized:
	+$(NATIVE) objects $(SANITIZED)

sanitized: $(VENV)/has-test
	+$(NATIVE) core $(SANITIZED)

oldest-gpu:
	+$(NATIVE) check-oldest-gpu WERROR=-Werror

# Links the same objects as a machine without nvcc would.
cpu-only:
	+$(NATIVE) core NVCC= OUT=build/cpu-only WERROR=-Werror

lint: $(VENV)/has-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(VENV)/has-test
	$(BIN)/ruff check --fix --select I
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CXX_SOURCES)

test-python: $(VENV)/has-test all
	$(PYTEST) $(IN_PARALLEL) $(SKIP_OPTIONS) -m 'not large and not real_cudnn and not real_gpu and not gpu_or_shim' \
	    --doctest-modules --doctest-glob='*.md' tests blocksparse README.md docs

# The tests that lean most on Keras's own ways, on the oldest release that setup.py allows.
OLDEST_KERAS := $(shell sed -n 's/.*"keras>=\([0-9.]*\).*/\1/p' setup.py)
KERAS_TESTS := tests/keras \
    $(patsubst %,--ignore=tests/keras/test_%.py,resnet50 random_models fused_networks gradual_pruning keras_layer transposed_layer)
test-oldest-keras: all $(VENV)/has-test | build/keras-$(OLDEST_KERAS)
	PYTHONPATH="$(CURDIR):$(CURDIR)/build/keras-$(OLDEST_KERAS)" $(PYTEST) $(IN_PARALLEL) $(SKIP_OPTIONS) \
	    --disable-warnings $(KERAS_TESTS)

build/keras-%: | $(VENV)/has-test
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $@.part keras==$*
	mv $@.part $@

# The core's tests again, under ASan and UBSan. Those of Winograd's error would take minutes, and cover no other code.
test-native: sanitized build/magic_test
	build/magic_test
	$(SANITIZED_PYTEST) $(IN_PARALLEL) tests/core -k 'not long_sums' $(SKIP_OPTIONS)

# The int8 kernels of every instruction set, on SIMDe's portable versions of their intrinsics.
HAS_SIMDE := $(shell $(CXX) -include simde/simde-common.h -E -x c++ /dev/null >/dev/null 2>&1 && echo 1)
test-emulated: all $(VENV)/has-test
ifdef HAS_SIMDE
	$(NATIVE) core NVCC= INT8_RULES=tests/emulation/build.mk OUT=build/emulated WERROR=-Werror
	$(PYTEST) $(IN_PARALLEL) --core-library build/emulated/libblocksparse_core.so tests/core/test_int8.py
else
	@echo "blocksparse: skipped test-emulated, which needs SIMDe's headers (libsimde-dev)"$(if $(CI),; false)
endif

# The CUDA code without a GPU: what nvcc makes of it, and then what it computes on the shim, under the sanitizers.
test-cuda: sanitized build/fragments_test
	build/fragments_test
	$(NATIVE) core check-oldest-gpu WERROR=-Werror
	$(BIN)/pytest -q $(IN_PARALLEL) tests/cuda/check_machine_code.py
	$(SANITIZED_PYTEST) $(IN_PARALLEL) tests/cuda -m 'not large and not real_gpu' $(SKIP_OPTIONS)

# Our header for ONNX Runtime against the real one, and the C++ example, on conda-forge's build of the runtime. Only
# x86-64 is sure to have one, so elsewhere even continuous integration goes on without it.
ONNXRUNTIME := build/onnxruntime-cpp
ONNXRUNTIME_CXX := $(CXX) -std=c++17 -Wall -Wextra -Werror -isystem $(ONNXRUNTIME)/include/onnxruntime/core/session
test-deploy: all $(VENV)/has-test
	@if $(MAKE) --no-print-directory $(ONNXRUNTIME)/is-installed; then $(MAKE) --no-print-directory run-deploy; else \
	    echo "blocksparse: skipped test-deploy, which needs micromamba and conda-forge's onnxruntime-cpp"; \
	    test -z "$(CI)" || test "$$(uname -m)" != x86_64; fi

.PHONY: run-deploy
run-deploy: build/run_model
	$(ONNXRUNTIME_CXX) -Isrc -fsyntax-only tests/native/onnxruntime_abi_test.cc
	$(PYTEST) tests/deploy/check_example.py

$(ONNXRUNTIME)/is-installed:
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --override-channels -c conda-forge 'onnxruntime-cpp=*=*cpu'
	@touch $@

build/run_model: examples/deploy/run_model.cc $(ONNXRUNTIME)/is-installed
	$(ONNXRUNTIME_CXX) $< -o $@ -L$(ONNXRUNTIME)/lib -Wl,-rpath,$(CURDIR)/$(ONNXRUNTIME)/lib -lonnxruntime

# The core with its CUDA code compiled for the host (tests/shim/README.md).
shim:
	$(NATIVE) core $(ON_SHIM) BUILD=build/shim OUT=build/shim WERROR=$(WERROR)

test-large: all sanitized build/magic_test
	build/magic_test --every-divisor
	$(BIN)/pytest -q -m large
	$(SANITIZED_PYTEST) -m large $(patsubst %,tests/cuda/test_%.py,edge_cases cudnn_values fuzz)

# Installs the package in every supported way, in environments of its own. Downloads two more TensorFlows.
test-install: $(VENV)/has-test
	$(BIN)/pytest -v --durations=0 tests/install/check_installs.py $(ARGS)

# The front ends on the CPU, with the Python and the frameworks of the GPU machine (docs/guides/gpu.md). Takes 6 GB.
GPU_VERSIONS := build/gpu-versions
test-gpu-versions: $(GPU_VERSIONS)/has-packages
	$(NATIVE) core jax NVCC= PYTHON=$(GPU_VERSIONS)/bin/python BUILD=$(GPU_VERSIONS)/native OUT=$(GPU_VERSIONS)/native
	$(GPU_VERSIONS)/bin/pytest -q $(IN_PARALLEL) tests/frontends \
	    --core-library $(GPU_VERSIONS)/native/libblocksparse_core.so -m 'not real_gpu' -k 'not tensorflow' --forbid-skips

$(GPU_VERSIONS)/has-packages: pyproject.toml
	python=$$($(PYTHON) tools/interpreters.py $(GPU_PYTHON)) && "$$python" -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet 'pip>=25.1'
	$(@D)/bin/python -m pip install --quiet --group gpu-versions
	@touch $@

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
	$(NVCC) $(NVCC_HOST) -std=c++17 -cudart none -Itests $< -o $@ \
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
