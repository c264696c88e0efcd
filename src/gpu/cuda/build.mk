# The CUDA code, where there is an nvcc. Included by src/Makefile.
#   NVCC=              builds for the CPU alone
#   CUDA_ARCHS="80 90" builds for fewer architectures, and sooner

include src/gpu/cuda/nvcc.mk
CUDA_ARCHS ?= 75 80 86 89 90 100 120

ifneq ($(HAS_NVCC),)

ARCHS := $(filter $(patsubst sm_%,%,$(shell $(NVCC) --list-gpu-code)),$(CUDA_ARCHS))
PTX_ARCH := compute_$(or $(lastword $(ARCHS)),$(error $(NVCC) supports none of CUDA_ARCHS="$(CUDA_ARCHS)"))
DEVICE_BUILD := $(ARCHS:%=sm_%) $(PTX_ARCH)
DEVICE_NOTICE := building the CUDA code for $(DEVICE_BUILD) with $(NVCC)
NVCC_FLAGS := -std=c++17 -O2 -Isrc -MMD -MP -ccbin $(CXX) --threads 0 -Xfatbin -compress-all \
    $(foreach arch,$(ARCHS),-gencode arch=compute_$(arch),code=sm_$(arch)) -gencode arch=$(PTX_ARCH),code=$(PTX_ARCH) \
    -Xcompiler -fPIC,-fvisibility=hidden,-Wall,-Wextra -Xptxas -warn-spills,-warn-lmem-usage \
    $(if $(WERROR),-Werror all-warnings) -DBS_CUDA_ARCHITECTURES='"$(DEVICE_BUILD)"'
DEVICE_OBJECTS := $(patsubst src/%.cu,$(BUILD)/%.o,$(DEVICE_SOURCES))

# nvcc knows where its toolkit is, even behind a wrapper script. The runtime is static, and opens the driver on first use.
CUDA_TOP := $(shell $(NVCC) --dryrun -c src/gpu/cuda/runtime.cu 2>&1 | sed -n 's/^.. TOP=//p' | tail -n 1)
CUDA_INCLUDE := $(wildcard $(CUDA_TOP)/include $(CUDA_TOP)/targets/*/include)
DEVICE_LIBRARIES := $(addprefix -L,$(wildcard $(CUDA_TOP)/lib64 $(CUDA_TOP)/lib $(CUDA_TOP)/targets/*/lib)) \
    -lcudart_static -ldl -lrt

$(DEVICE_OBJECTS): $(BUILD)/%.o: src/%.cu src/gpu/cuda/build.mk $(BUILD)/device.txt
	@mkdir -p $(@D)
	$(NVCC) $(NVCC_FLAGS) -c $< -o $@

else

DEVICE_NOTICE := building for the CPU only, since $(if $(NVCC),$(NVCC) is not nvcc 12 or 13,there is no nvcc)
DEVICE_OBJECTS := $(BUILD)/gpu/cuda/absent.o

$(DEVICE_OBJECTS): src/gpu/cuda/absent.cc $(BUILD)/device.txt
	@mkdir -p $(@D)
	$(CXX) $(CORE_FLAGS) -c $< -o $@

endif

# Rewritten only when the kind of build changes.
.PHONY: device-changed
$(BUILD)/device.txt: device-changed
	@mkdir -p $(@D)
	@echo "blocksparse: $(DEVICE_NOTICE)" | tee $@.new
	@cmp -s $@.new $@ || cp $@.new $@
