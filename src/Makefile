# The native build, for `make` and `pip` alike. Run from the project's root: make -f src/Makefile [core|tensorflow|jax]

PYTHON ?= python3
BUILD ?= build/native
OUT ?= blocksparse/_native
# `make test` turns warnings into errors; a user's newer compiler may not fail an install.
WERROR ?=
SANITIZE ?=

COMMON_FLAGS := -std=c++17 -O2 -fPIC -pthread -Isrc -Wall -Wextra $(WERROR) -MMD -MP $(SANITIZE) $(CXXFLAGS)
CORE_FLAGS := $(COMMON_FLAGS) -Wshadow -fvisibility=hidden -fvisibility-inlines-hidden
VERSION := $(shell sed -n 's/^version = //p' pyproject.toml)
CORE_LIBRARY := $(OUT)/libblocksparse_core.so

ISAS := baseline
ifneq ($(filter x86_64%,$(shell $(CXX) -dumpmachine)),)
ISAS += avx2 avx512
endif
# For the tests' own builds, which never leave the machine.
ifdef ONLY_ISA
ISAS := $(ONLY_ISA)
CORE_FLAGS += -DBS_ONLY_ISA=$(ONLY_ISA)
endif
ISA_FLAGS_avx2 := -mavx2 -mfma -mf16c
ISA_FLAGS_avx512 := $(ISA_FLAGS_avx2) -mavx512f -mavx512dq -mavx512bw -mavx512vl

# The files of some name at any depth below some folders. A new folder needs no line here.
sources = $(sort $(shell find $(wildcard $(1)) -name '$(2)'))

# The CPU's kernels/ are compiled once for each instruction set, and an absent.cc stands in for what a build lacks.
KERNEL_SOURCES := $(call sources,src/cpu/*/kernels,*.cc)
DEVICE_SOURCES := $(call sources,src/gpu,*.cu)
CORE_SOURCES := $(filter-out $(KERNEL_SOURCES) %/absent.cc src/cpu/int8/isa/% src/gpu/cudnn/graph/%,$(call sources,src/core src/cpu src/gpu,*.cc))
CORE_OBJECTS := $(patsubst src/%.cc,$(BUILD)/%.o,$(CORE_SOURCES))
KERNEL_OBJECTS := $(foreach isa,$(ISAS),$(patsubst src/%.cc,$(BUILD)/$(isa)/%.o,$(KERNEL_SOURCES)))

.PHONY: all core objects print-device-code objects-changed
# The core serves PyTorch as it is. Each other framework that is installed gets its glue.
GLUES ?= $(shell $(PYTHON) -c "import importlib.util as u; print(*(glue for glue, module in [('tensorflow',) * 2, ('jax', 'jaxlib')] if u.find_spec(module)))")
all: core $(GLUES)
print-device-code:
	@echo 'device code: $(DEVICE_BUILD)'

# Defines DEVICE_OBJECTS and DEVICE_LIBRARIES. The tests have rules of their own, which build for the host.
DEVICE_RULES ?= src/gpu/cuda/build.mk
include $(DEVICE_RULES)
include src/gpu/cudnn/build.mk
include src/cpu/int8/build.mk

# The slowest start first. These need no Python package, so they can be compiled while pip fetches TensorFlow.
objects: $(KERNEL_OBJECTS) $(INT8_OBJECTS) $(DEVICE_OBJECTS) $(CORE_OBJECTS)
core: objects $(CORE_LIBRARY) onnxruntime

# These have no hot loop, and under the sanitizers they compile in half the time at -Og.
$(CORE_OBJECTS): $(BUILD)/%.o: src/%.cc src/Makefile
	@mkdir -p $(@D)
	$(CXX) $(CORE_FLAGS) $(if $(SANITIZE),-Og) -c $< -o $@

# A release may change which kernel is the fastest, so the tuner's files depend on it.
$(BUILD)/gpu/tuner.o: pyproject.toml
$(BUILD)/gpu/tuner.o: CORE_FLAGS += -DBS_VERSION='$(VERSION)'

define kernel_rule
$$(BUILD)/$(1)/%.o: src/%.cc src/Makefile
	@mkdir -p $$(@D)
	$$(CXX) $$(CORE_FLAGS) $$(ISA_FLAGS_$(1)) -ffp-contract=fast -DBS_ISA=$(1) -c $$< -o $$@
endef
$(foreach isa,$(ISAS),$(eval $(call kernel_rule,$(isa))))

# The linker keeps the first copy of an inline function, so the baseline's objects come before those of other sets.
LINKED_OBJECTS := $(CORE_OBJECTS) $(DEVICE_OBJECTS) $(CUDNN_OBJECTS) $(KERNEL_OBJECTS) $(INT8_OBJECTS)
# Rewritten only when that list changes, as when a source is gone or the build is for other GPUs.
OBJECT_LIST := $(BUILD)/$(subst /,-,$(OUT)).objects
$(OBJECT_LIST): objects-changed
	@mkdir -p $(@D)
	@echo $(LINKED_OBJECTS) | cmp -s - $@ || echo $(LINKED_OBJECTS) > $@

# TensorFlow exports CUDA symbols of its own, which ours must neither bind to nor replace.
$(CORE_LIBRARY): $(LINKED_OBJECTS) $(OBJECT_LIST) src/core/exports.map
	@mkdir -p $(@D)
	$(if $(CUDNN_NOTICE),@echo "blocksparse: $(CUDNN_NOTICE)")
	$(CXX) -shared -pthread $(SANITIZE) $(LDFLAGS) $(LINKED_OBJECTS) $(DEVICE_LIBRARIES) -ldl -o $@ \
	    -Wl,-soname,$(@F),--version-script=src/core/exports.map,--exclude-libs,ALL $(if $(SANITIZE),,-z defs)

include src/tensorflow/build.mk
include src/xla/build.mk
include src/onnxruntime/build.mk
-include $(LINKED_OBJECTS:.o=.d)
