# Finds nvcc. HAS_NVCC is empty unless its version will do.

NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard $(CUDA_HOME)/bin/nvcc /usr/local/cuda/bin/nvcc))
NVCC_MAJOR := $(if $(NVCC),$(shell $(NVCC) --version | sed -n 's/.*release \([0-9]*\).*/\1/p'))
HAS_NVCC := $(filter 12 13,$(NVCC_MAJOR))
