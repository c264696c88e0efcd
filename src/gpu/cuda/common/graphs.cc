#include "gpu/cuda/common/graphs.h"

#include <atomic>
#include <utility>

#include "gpu/cuda/common/runtime.h"

namespace blocksparse::cuda {
namespace {

struct Kept {
  std::shared_ptr<const void> value;
  Kept* next = nullptr;
};

std::atomic<Kept*> left_by_graphs{nullptr};  // a list

void leave(void* address) {
  Kept* kept = static_cast<Kept*>(address);
  kept->next = left_by_graphs;
  while (!left_by_graphs.compare_exchange_weak(kept->next, kept)) {
  }
}

}  // namespace

void keep_for_graph(void* stream, std::shared_ptr<const void> value) {
  if (is_capturing(stream)) call_when_graph_ends(stream, leave, new Kept{std::move(value)});
}

void release_what_graphs_left() {
  for (Kept* kept = left_by_graphs ? left_by_graphs.exchange(nullptr) : nullptr; kept;) {
    delete std::exchange(kept, kept->next);
  }
}

}  // namespace blocksparse::cuda
