#include "gpu/cudnn/selection.h"

#include "gpu/cuda/common/memory.h"

namespace blocksparse::cudnn {
namespace {

bool needs_less(const Engine* a, const Engine* b) { return a->workspace_bytes < b->workspace_bytes; }

}  // namespace

int32_t preference_of(const bs_cuda_context& context) {
  require_range("cudnn_prefer", context.cudnn_prefer, BS_FASTEST, BS_NO_WORKSPACE);
  require_range("workspace_byte_limit", context.workspace_byte_limit, 0, INT64_MAX);
  return context.cudnn_prefer == BS_AUTOTUNE && context.deterministic ? BS_FASTEST : context.cudnn_prefer;
}

EngineRules rules_of(const bs_cuda_context& context) {
  return {cuda::compute_capability(), context.allow_tf32 != 0, preference_of(context) == BS_AUTOTUNE};
}

std::string Selection::describe() const {
  std::string text = "cuDNN: ";
  for (const Engine* engine : engines)
    text += join(engine->name, ", ", engine->workspace_bytes, " bytes of workspace; ");
  return text + join(scratch_bytes, " bytes of scratch in all");
}

Selector::Selector(const Layout& layout, int64_t rest_bytes, int64_t byte_limit, const char* properties)
    : copy_bytes_(cuda::kScratchAlignment + layout.bytes),
      rest_bytes_(rest_bytes),
      most_workspace_(byte_limit - copy_bytes_) {
  if (most_workspace_ < rest_bytes) {
    fail(BS_UNAVAILABLE, "cuDNN's copies need ", copy_bytes_ + rest_bytes, " bytes, but workspace_byte_limit is ",
         byte_limit);
  }
  for (const CallLayout& call : layout.calls) engines_.push_back(Engines::find(call.convolution, properties));
}

std::vector<const Engine*> Selector::within(size_t call, int64_t workspace_bytes, size_t most) {
  std::vector<const Engine*> found;
  const Engine* engine;
  for (size_t index = 0; found.size() < most && (engine = engines_[call]->at(index)); ++index) {
    if (engine->workspace_bytes <= workspace_bytes) found.push_back(engine);
  }
  if (found.empty()) fail(BS_UNAVAILABLE, "cuDNN has no plan within ", workspace_bytes, " bytes of workspace");
  return found;
}

const Engine* Selector::smallest(size_t call) {
  const Engine *best = within(call, most_workspace_, 1)[0], *engine;
  for (size_t index = 0; best->workspace_bytes > 0 && (engine = engines_[call]->at(index)); ++index) {
    best = std::min(best, engine, needs_less);
  }
  return best;
}

Selection Selector::select(int32_t preference, size_t rank) {
  std::vector<const Engine*> engines;
  size_t most = 1;
  for (size_t call = 0; call < engines_.size(); ++call) {
    if (preference == BS_LIMITED_WORKSPACE) {
      engines.push_back(smallest(call));
    } else {
      const auto found = within(call, preference == BS_NO_WORKSPACE ? 0 : most_workspace_, rank + 1);
      engines.push_back(found.back());
      most = std::max(most, found.size());
    }
  }
  if (most <= rank) fail(BS_UNAVAILABLE, "cuDNN has only ", most, " plans");
  const int64_t workspace = (*std::max_element(engines.begin(), engines.end(), needs_less))->workspace_bytes;
  return {std::move(engines), workspace, copy_bytes_ + std::max(workspace, rest_bytes_)};
}

}  // namespace blocksparse::cudnn
