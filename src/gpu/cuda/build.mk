# The CUDA code, where there is an nvcc. Included by src/Makefile. docs/guides/install.md describes the settings.
#   NVCC=               builds for the CPU alone
#   CUDA_ARCHS="80 90"  or `all`. The default is this machine's GPUs

include src/gpu/cuda/nvcc.mk

ifneq ($(HAS_NVCC),)

ARCHS := $(shell $(PYTHON) src/gpu/cuda/architectures.py "$(CUDA_ARCHS)" "$$($(NVCC) --list-gpu-code)")
PTX_ARCH := compute_$(or $(lastword $(ARCHS)),$(error $(NVCC) supports none of CUDA_ARCHS="$(CUDA_ARCHS)"))
DEVICE_BUILD := $(ARCHS:%=sm_%) $(PTX_ARCH)
DEVICE_NOTICE := building the CUDA code for $(DEVICE_BUILD) with $(NVCC)
# Each choice of architectures has its own objects, so going back to one compiles nothing.
DEVICE_FOLDER := $(BUILD)/sm_$(subst $() ,_,$(ARCHS))
DEVICE_OBJECTS := $(patsubst src/%.cu,$(DEVICE_FOLDER)/%.o,$(DEVICE_SOURCES))

NVCC_FLAGS := -std=c++17 -O2 -Isrc $(NVCC_HOST) -Xptxas -warn-spills,-warn-lmem-usage \
    $(if $(WERROR),-Werror all-warnings) -DBS_CUDA_ARCHITECTURES='"$(DEVICE_BUILD)"'
GENCODE := $(foreach arch,$(ARCHS),-gencode arch=compute_$(arch),code=sm_$(arch)) \
    -gencode arch=$(PTX_ARCH),code=$(PTX_ARCH)

# nvcc knows where its toolkit is, even behind a wrapper script. The runtime is static, and opens the driver on first use.
CUDA_TOP := $(shell $(NVCC) --dryrun -c any.cu 2>&1 | sed -n 's/^.. TOP=//p' | tail -n 1)
# Debian's and Ubuntu's names none, since its headers and libraries lie with the system's.
CUDA_INCLUDE := $(if $(CUDA_TOP),$(wildcard $(CUDA_TOP)/include $(CUDA_TOP)/targets/*/include),/usr/include)
CUDA_LIBRARIES := $(if $(CUDA_TOP),$(wildcard $(CUDA_TOP)/lib64 $(CUDA_TOP)/lib $(CUDA_TOP)/targets/*/lib))
DEVICE_LIBRARIES := $(addprefix -L,$(CUDA_LIBRARIES)) -lcudart_static -ldl -lrt
CUDNN_NOTICE := $(if $(CUDA_INCLUDE),,built without cuDNN: the CUDA headers are not in $(CUDA_TOP); set CUDA_INCLUDE)

$(DEVICE_OBJECTS): $(DEVICE_FOLDER)/%.o: src/%.cu src/gpu/cuda/build.mk
	@mkdir -p $(@D)
	$(NVCC) $(NVCC_FLAGS) $(GENCODE) --threads 0 -Xfatbin -compress-all -MMD -MP \
	    -Xcompiler -fPIC,-fvisibility=hidden,-Wall,-Wextra -c $< -o $@

# For the tests: the kernels also compile, without spills, for the oldest GPU. That is quick, as it has few of them.
.PHONY: check-oldest-gpu
check-oldest-gpu: $(DEVICE_OBJECTS:.o=.sm_75.cubin)
$(DEVICE_FOLDER)/%.sm_75.cubin: src/%.cu $(DEVICE_FOLDER)/%.o
	$(NVCC) $(NVCC_FLAGS) -arch=sm_75 -cubin $< -o $@

else

DEVICE_NOTICE := building for the CPU only, since $(if $(NVCC),$(NVCC) is not nvcc 12 or 13,there is no nvcc)
DEVICE_OBJECTS := $(patsubst src/%.cc,$(BUILD)/%.o,$(call sources,src/gpu/cuda,absent.cc) src/gpu/cudnn/absent.cc)

$(DEVICE_OBJECTS): $(BUILD)/%.o: src/%.cc src/Makefile
	@mkdir -p $(@D)
	$(CXX) $(CORE_FLAGS) -c $< -o $@

endif

.PHONY: device-notice
core: device-notice
device-notice:
	@echo "blocksparse: $(DEVICE_NOTICE)"
