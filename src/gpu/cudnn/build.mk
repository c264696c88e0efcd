# The code that includes cuDNN's headers, wherever there is CUDA code. Included by src/Makefile after the device's
# rules, which set CUDA_INCLUDE. The library itself is opened at run time.

ifneq ($(CUDA_INCLUDE),)
CUDNN_INCLUDE ?= $(shell $(PYTHON) src/gpu/cudnn/find_headers.py $(CUDA_INCLUDE) /usr/include $(wildcard /usr/include/*-linux-gnu))
CUDNN_HEADERS := $(CUDNN_INCLUDE)
CUDNN_NOTICE := $(if $(CUDNN_HEADERS),,built without cuDNN: its headers were not found; set CUDNN_INCLUDE)
endif

CUDNN_SOURCES := $(call sources,src/gpu/cudnn/graph,*.cc)
CUDNN_SOURCES := $(if $(CUDNN_HEADERS),$(filter-out %/absent.cc,$(CUDNN_SOURCES)),$(filter %/absent.cc,$(CUDNN_SOURCES)))
CUDNN_OBJECTS := $(patsubst src/%.cc,$(BUILD)/%.o,$(CUDNN_SOURCES))
# The compiler searches /usr/include anyway. Naming it would put it before the C++ headers, which must come first.
CUDNN_FLAGS := $(if $(filter-out /usr/include,$(CUDNN_HEADERS)),-isystem "$(CUDNN_HEADERS)") \
    $(addprefix -isystem ,$(filter-out /usr/include,$(CUDA_INCLUDE)))

$(CUDNN_OBJECTS): $(BUILD)/%.o: src/%.cc src/gpu/cudnn/build.mk
	@mkdir -p $(@D)
	$(CXX) $(CORE_FLAGS) $(CUDNN_FLAGS) -c $< -o $@
