#include "core/plan.h"

#include <numeric>

namespace blocksparse {

TableStore::TableStore(std::string_view bytes) : size_(bytes.size()) {
  Directory(bytes.data(), size_);  // refuses an absurd size before it is allocated
  words_.reset(new char[size_]);
  std::memcpy(words_.get(), bytes.data(), size_);
}

std::vector<int32_t> items_by_first_result(const ChannelGrid& grid) {
  std::vector<int32_t> order(grid.items.size);
  std::iota(order.begin(), order.end(), 0);
  const auto head = [&](int32_t item) { return grid.results[grid.items[item].first_result]; };
  std::sort(order.begin(), order.end(), [&](int32_t a, int32_t b) { return head(a) < head(b); });
  return order;
}

int64_t element_bytes(int32_t dtype) { return dtype == BS_FLOAT64 ? 8 : dtype == BS_FLOAT32 ? 4 : 2; }

const char* pass_name(int32_t pass) { return pass == BS_FPROP ? "fprop" : pass == BS_BPROP ? "bprop" : "updat"; }

Problem problem_of(const bs_call& call) { return {call.pass, call.dtype, call.layout, call.batch}; }

Tensors tensors_of(const bs_call& call, const bs_tensors& tensors) {
  require_range("activation", call.activation, BS_LINEAR, call.pass == BS_UPDAT ? BS_LINEAR : BS_GELU);
  const int32_t vector_dtype = tensors.wide_vectors && call.dtype != BS_FLOAT64 ? BS_FLOAT32 : call.dtype;
  const bs_epilogue epilogue{tensors.scale, tensors.bias,    tensors.residual,
                             vector_dtype,  call.activation, tensors.slope};
  return {tensors.source,  tensors.operand,       tensors.result,  epilogue,
          tensors.scratch, tensors.scratch_bytes, tensors.prepared};
}

}  // namespace blocksparse

using namespace blocksparse;

bs_plan::bs_plan(std::string_view channel_bytes, std::string_view image_bytes)
    : channels(ChannelPlan::shared(channel_bytes)), image(image_bytes) {
  require_range("the number of weights", weight_count(), 1, kMaxWeights);
}

void bs_plan::check(const Problem& call) const {
  require_range("pass", call.pass, BS_FPROP, BS_UPDAT);
  require_range("dtype", call.dtype, BS_FLOAT32, BS_FLOAT64);
  require_range("layout", call.layout, BS_CHANNELS_FIRST, BS_CHANNELS_LAST);
  require(call.batch >= 0, "batch must not be negative, got ", call.batch);
  const int64_t bytes = element_bytes(call.dtype);
  const Sizes& sizes = channels->sizes;
  checked_product("the input's size in bytes", {call.batch, sizes.in_channels, image.mpq.source_positions(), bytes});
  checked_product("the output's size in bytes", {call.batch, sizes.out_channels, image.mpq.result_positions(), bytes});
}

void bs_plan::check(const Problem& call, const Tensors& tensors, size_t scratch_needed) const {
  const auto check_tensor = [&](const char* name, const void* tensor, bool needed) {
    require(tensor || !needed, "the ", name, " tensor is null");
    require(reinterpret_cast<uintptr_t>(tensor) % element_bytes(call.dtype) == 0, "the ", name,
            " tensor is not aligned to its element size");
  };
  check_tensor("source", tensors.source, call.batch > 0);
  check_tensor("operand", tensors.operand, call.batch > 0);
  check_tensor("bias", tensors.epilogue.bias, false);
  check_tensor("result", tensors.result, call.batch > 0 || call.pass == BS_UPDAT);
  require(!tensors.epilogue.bias || call.pass != BS_UPDAT, "the filter gradient takes no bias");
  const size_t scratch_given = tensors.scratch ? tensors.scratch_bytes : 0;
  require(scratch_given >= scratch_needed, "the call needs ", scratch_needed, " bytes of scratch, got ", scratch_given);
}
