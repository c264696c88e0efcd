# Finds nvcc. HAS_NVCC is empty unless its version will do.

NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard $(CUDA_HOME)/bin/nvcc /usr/local/cuda/bin/nvcc))
NVCC_MAJOR := $(if $(NVCC),$(shell $(NVCC) --version | sed -n 's/.*release \([0-9]*\).*/\1/p'))
HAS_NVCC := $(filter 12 13,$(NVCC_MAJOR))

# nvcc takes one program as its host compiler, but CXX may be a command such as "ccache g++ -m64".
NVCC_HOST := -ccbin $(firstword $(filter-out %ccache %distcc %icecc,$(CXX))) $(addprefix -Xcompiler=,$(filter -%,$(CXX)))
