// The one CUDA graph, which collects all that is captured until a test destroys it.
#pragma once

#include <functional>
#include <utility>
#include <vector>

namespace shim {

struct Graph {
  void destroy() {
    nodes.clear();
    for (const auto& end : std::exchange(at_end, {})) end();
  }

  std::vector<std::function<int()>> nodes;  // each gives its cudaError_t
  std::vector<std::function<void()>> at_end;
};

inline Graph& graph = *new Graph;

}  // namespace shim
