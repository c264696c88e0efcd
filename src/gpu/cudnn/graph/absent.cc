// Stands in for this folder where there is no CUDA code, or cuDNN's headers were not found.
#include "core/error.h"
#include "gpu/cudnn/engines.h"

namespace blocksparse::cudnn {

int64_t library_version() {
  fail(BS_UNAVAILABLE, "this build of blocksparse has no cuDNN support; build it again with nvcc on PATH and either ",
       "tensorflow or nvidia-cudnn-cu12 installed");
}

std::unique_ptr<Engines> Engines::find(const GroupedConvolution&, const char*) {
  library_version();
  return nullptr;
}

void start_on_current_device() { library_version(); }

void suggest_library(const char*) {}

}  // namespace blocksparse::cudnn
