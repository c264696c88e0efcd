# Device rules for src/Makefile that compile the CUDA sources for the host. README.md has the rest.

SHIM_FLAGS := -Itests/shim/include -Itests $(CORE_FLAGS) -fno-strict-aliasing -Wno-psabi
SHIM_KERNELS := $(patsubst src/%.cu,$(BUILD)/shim/%.o,$(DEVICE_SOURCES))
SHIM_OBJECTS := $(patsubst tests/%.cc,$(BUILD)/%.o,$(filter-out tests/shim/cudnn/%,$(call sources,tests/shim,*.cc)))
DEVICE_OBJECTS := $(SHIM_KERNELS) $(SHIM_OBJECTS)
DEVICE_LIBRARIES := -ldl
CUDA_INCLUDE := tests/shim/include

# A GPU faults on a misaligned access, so even a build without the sanitizers traps on one.
$(SHIM_KERNELS): $(BUILD)/shim/%.o: src/%.cu tests/shim/build.mk
	@mkdir -p $(@D)
	$(CXX) $(SHIM_FLAGS) $(if $(SANITIZE),,-fsanitize=alignment -fsanitize-undefined-trap-on-error) \
	    -DBS_CUDA_ARCHITECTURES='"host_shim"' -include cuda_runtime.h -x c++ -c $< -o $@

# The shim checks its own accesses, and is where the time goes. A shadow stack could not follow its fibers.
$(SHIM_OBJECTS): $(BUILD)/%.o: tests/%.cc tests/shim/build.mk
	@mkdir -p $(@D)
	$(CXX) $(SHIM_FLAGS) -O3 -fno-sanitize=all -fcf-protection=none -c $< -o $@

# The stand-in for cuDNN, beside the core. CUDNN_FLAGS comes later, from src/gpu/cudnn/build.mk.
core: $(OUT)/libcudnn_stand_in.so
$(OUT)/libcudnn_stand_in.so: $(wildcard tests/shim/cudnn/*) tests/shim/build.mk
	@mkdir -p $(@D)
	$(CXX) -std=c++17 -O2 -Wall -Wextra $(WERROR) $(CUDNN_FLAGS) -shared -fPIC -Wl,-Bsymbolic $(filter %.cc,$^) -o $@
