#include "core/plan.h"

namespace blocksparse {

TableStore::TableStore(std::string_view bytes) : size_(bytes.size()) {
  Directory(bytes.data(), size_).verify_checksum();  // refuses an absurd size before it is allocated
  words_.reset(new char[size_]);
  std::memcpy(words_.get(), bytes.data(), size_);
}

int64_t element_bytes(int32_t dtype) { return dtype == BS_FLOAT64 ? 8 : dtype == BS_FLOAT32 ? 4 : 2; }

const char* pass_name(int32_t pass) { return pass == BS_FPROP ? "fprop" : pass == BS_BPROP ? "bprop" : "updat"; }

}  // namespace blocksparse

using namespace blocksparse;

bs_plan::bs_plan(std::string_view channel_bytes, std::string_view image_bytes)
    : channels(ChannelPlan::shared(channel_bytes)), image(image_bytes) {
  require_range("the number of weights", weight_count(), 1, kMaxWeights);
}
