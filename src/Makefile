# The native build, for `make` and `pip` alike. Run from the project's root: make -f src/Makefile [core|tensorflow]

PYTHON ?= python3
BUILD ?= build/native
OUT ?= blocksparse/_native
# `make test` turns warnings into errors; a user's newer compiler may not fail an install.
WERROR ?=
SANITIZE ?=

COMMON_FLAGS := -std=c++17 -O2 -fPIC -pthread -Isrc -Wall -Wextra $(WERROR) -MMD -MP $(SANITIZE) $(CXXFLAGS)
CORE_FLAGS := $(COMMON_FLAGS) -Wshadow -fvisibility=hidden -fvisibility-inlines-hidden
CORE_LIBRARY := $(OUT)/libblocksparse_core.so

ISAS := baseline
ifneq ($(filter x86_64%,$(shell $(CXX) -dumpmachine)),)
ISAS += avx2 avx512
endif
ISA_FLAGS_avx2 := -mavx2 -mfma -mf16c
ISA_FLAGS_avx512 := $(ISA_FLAGS_avx2) -mavx512f -mavx512dq -mavx512bw -mavx512vl

CORE_OBJECTS := $(patsubst src/%.cc,$(BUILD)/%.o,$(wildcard src/core/*.cc src/cpu/*.cc src/gpu/cuda/*.cc src/gpu/cudnn/*.cc))
CORE_OBJECTS := $(filter-out %/cuda/absent.o,$(CORE_OBJECTS))
DEVICE_SOURCES := src/gpu/cuda/runtime.cu $(wildcard src/gpu/cuda/kernels/*.cu)
KERNEL_OBJECTS := $(ISAS:%=$(BUILD)/cpu/kernels/%.o)

.PHONY: all core print-device-code
all: core tensorflow
# The slowest objects start first. The link keeps them last, so that shared inline functions come from the baseline.
core: $(KERNEL_OBJECTS) $(CORE_LIBRARY)
print-device-code:
	@echo 'device code: $(DEVICE_BUILD)'

# Defines DEVICE_OBJECTS and DEVICE_LIBRARIES. The tests have rules of their own, which build for the host.
DEVICE_RULES ?= src/gpu/cuda/build.mk
include $(DEVICE_RULES)
include src/gpu/cudnn/build.mk

$(CORE_OBJECTS): $(BUILD)/%.o: src/%.cc src/Makefile
	@mkdir -p $(@D)
	$(CXX) $(CORE_FLAGS) -c $< -o $@

$(KERNEL_OBJECTS): $(BUILD)/cpu/kernels/%.o: src/cpu/kernels/kernels.cc src/Makefile
	@mkdir -p $(@D)
	$(CXX) $(CORE_FLAGS) $(ISA_FLAGS_$*) -ffp-contract=fast -DBS_ISA=$* -c $< -o $@

# TensorFlow exports CUDA symbols of its own, which ours must neither bind to nor replace.
$(CORE_LIBRARY): $(CORE_OBJECTS) $(KERNEL_OBJECTS) $(DEVICE_OBJECTS) $(CUDNN_OBJECTS) src/core/exports.map
	@mkdir -p $(@D)
	$(CXX) -shared -pthread $(SANITIZE) $(LDFLAGS) $(filter %.o,$^) $(DEVICE_LIBRARIES) -ldl -o $@ \
	    -Wl,-soname,$(@F),--version-script=src/core/exports.map,--exclude-libs,ALL

include src/tensorflow/build.mk
-include $(CORE_OBJECTS:.o=.d) $(KERNEL_OBJECTS:.o=.d) $(DEVICE_OBJECTS:.o=.d) $(CUDNN_OBJECTS:.o=.d)
