// As much as cuDNN's header needs.
#pragma once

#include <cstddef>

using cudaStream_t = struct CUstream_st*;
using cudaGraph_t = struct CUgraph_st*;
