// Chooses an engine for each call of a layout, within the limit on all scratch.
#pragma once

#include "blocksparse_cuda.h"
#include "gpu/cudnn/layout.h"

namespace blocksparse::cudnn {

// The preference that holds once the determinism switch has had its say.
int32_t preference_of(const bs_cuda_context& context);
EngineRules rules_of(const bs_cuda_context& context);  // on the current device

struct Selection {
  std::string describe() const;

  std::vector<const Engine*> engines;
  int64_t workspace_bytes = 0, scratch_bytes = 0;
};

// Not thread-safe. Throws BS_UNAVAILABLE, with the reason, where the limit or cuDNN leaves a call without an engine.
class Selector {
 public:
  // Our kernels' `rest_bytes` for the other blocks share the room of the workspace.
  Selector(const Layout& layout, int64_t rest_bytes, int64_t byte_limit, const char* properties);

  // For BS_FASTEST and BS_AUTOTUNE, each call takes the engine of this rank among those within the limit, or else its
  // last one. Some call must have that many.
  Selection select(int32_t preference, size_t rank);

  static constexpr size_t kMostCandidates = 16;

 private:
  std::vector<const Engine*> within(size_t call, int64_t workspace_bytes, size_t most);
  const Engine* smallest(size_t call);

  const int64_t copy_bytes_, rest_bytes_, most_workspace_;
  std::vector<std::unique_ptr<Engines>> engines_;
};

}  // namespace blocksparse::cudnn
