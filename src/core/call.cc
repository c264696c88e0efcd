#include "core/call.h"

#include <cstddef>

#include "core/causality.h"

namespace blocksparse {
namespace {

// Calls visit(name, tensor) for the filter and each vector that the call has.
template <typename Visit>
void for_each_weight(const bs_call& call, Visit visit) {
  if (call.pass != BS_UPDAT) visit("filter", call.operand);
  for (int vector = 0; vector < BS_VECTOR_COUNT; ++vector) {
    if (call.vectors[vector].given) visit(vector_name(vector), call.vectors[vector]);
  }
}

// Likewise for every tensor but the result.
template <typename Visit>
void for_each_input(const bs_call& call, Visit visit) {
  visit(source_name(call.pass), call.source);
  if (call.pass == BS_UPDAT) visit(operand_name(call.pass), call.operand);
  if (call.residual.given) visit("residual", call.residual);
  for_each_weight(call, visit);
}

void check_known(const char* name, const bs_tensor& tensor) {
  const Dimensions shape(tensor.shape, tensor.rank);
  require(tensor.rank != BS_UNKNOWN && std::count(tensor.shape, tensor.shape + tensor.rank, BS_UNKNOWN) == 0, name,
          " must have a known shape, got ", shape);
  require(shape.fit_in(INT64_MAX / element_bytes(tensor.dtype)), "the size of ", name, " in bytes exceeds 2^63");
}

// Whether the tensor is dense with its axes in the order listed, or else with its channels at the other end.
bool is_dense(const bs_tensor& tensor, int32_t axes, bool is_moved) {
  if (!tensor.has_strides && !is_moved) return true;
  if (bytes_of(tensor) == 0) return true;
  const int rank = tensor.rank;
  int order[BS_MAX_RANK];  // slowest first
  int64_t row_major[BS_MAX_RANK], elements = 1;
  for (int axis = rank - 1; axis >= 0; elements *= tensor.shape[axis--]) {
    order[axis] = axis;
    row_major[axis] = elements;
  }
  if (is_moved) std::rotate(order + 1, axes == BS_CHANNELS_LAST ? order + rank - 1 : order + 2, order + rank);

  const int64_t* strides = tensor.has_strides ? tensor.strides : row_major;
  elements = 1;
  for (int place = rank - 1; place >= 0; elements *= tensor.shape[order[place--]]) {
    const int axis = order[place];
    if (tensor.shape[axis] > 1 && strides[axis] != elements) return false;  // that of a single element means nothing
  }
  return true;
}

// The order in memory that all the images share. Where either fits, as with one channel, it is that of their shapes.
int32_t layout_of(const bs_call& call) {
  bool as_listed = true, as_moved = true;
  const auto add = [&](const char* name, const bs_tensor& tensor) {
    const bool is_image = tensor.rank > 1;
    const bool listed = is_dense(tensor, call.axes, false), moved = is_image && is_dense(tensor, call.axes, true);
    if (!listed && !moved) {
      fail(BS_INVALID_ARGUMENT, name, " must be contiguous", is_image ? ", channels first or channels last" : "",
           ", got strides ", Dimensions(tensor.strides, tensor.rank), " for shape ",
           Dimensions(tensor.shape, tensor.rank));
    }
    if (!is_image) return;
    as_listed &= listed;
    as_moved &= moved;
    require(as_listed || as_moved, name, " must lie in memory as the other images do: all channels first, or all last");
  };
  for_each_input(call, add);
  add("the result", call.result);
  const int32_t moved = call.axes == BS_CHANNELS_LAST ? BS_CHANNELS_FIRST : BS_CHANNELS_LAST;
  return as_listed ? call.axes : moved;
}

void check_address(const char* name, const bs_tensor& tensor) {
  require(tensor.data || bytes_of(tensor) == 0, name, " has a null pointer");
  require(reinterpret_cast<uintptr_t>(tensor.data) % element_bytes(tensor.dtype) == 0, name,
          " is not aligned to its element size");
}

bool overlap(const bs_tensor& a, const bs_tensor& b) {
  const auto start = [](const bs_tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.data); };
  return std::max(start(a), start(b)) < std::min(start(a) + bytes_of(a), start(b) + bytes_of(b));
}

}  // namespace

bs_call read_call(const bs_call* call) {
  require(call, "call is null");
  require_range("struct_size", call->struct_size, offsetof(bs_call, vectors), sizeof(bs_call));
  bs_call copy{};
  std::memcpy(&copy, call, call->struct_size);
  return copy;
}

CheckedCall::CheckedCall(const bs_convolution* convolution, const bs_call* given) : call(read_call(given)) {
  require(convolution, "convolution is null");
  const Measured measured = convolution->shapes().measure(call);
  if (!call.result.given) call.result = measured.result;
  for_each_input(call, check_known);
  check_known("the result", call.result);
  require_range("algorithm", call.algorithm, BS_ANY_ALGORITHM, BS_DIRECT);
  const int32_t layout = layout_of(call);
  plan = convolution->plan_for(measured.input_size);
  const bool needs_plain_sums =
      call.algorithm == BS_DIRECT || may_be_causal(plan->image.mpq, convolution->shapes().window());
  problem = {call.pass, call.source.dtype, layout, call.source.shape[0], needs_plain_sums};
}

void CheckedCall::check_addresses() const {
  check_address("the result", call.result);
  for_each_input(call, [&](const char* name, const bs_tensor& tensor) {
    check_address(name, tensor);
    const bool is_in_place = &tensor == &call.residual && tensor.data == call.result.data && call.backend == BS_CPU;
    require(is_in_place || !overlap(tensor, call.result), "the result must not overlap ", name);
  });
}

void CheckedCall::check_weight_addresses() const { for_each_weight(call, check_address); }

int64_t bytes_of(const bs_tensor& tensor) {
  int64_t bytes = element_bytes(tensor.dtype);
  for (int axis = 0; axis < tensor.rank; ++axis) bytes *= tensor.shape[axis];
  return bytes;
}

}  // namespace blocksparse
