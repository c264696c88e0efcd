// A node of one of the ops that ops.cc declares, in the core's terms. Shape inference, the kernels and XLA share it.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "blocksparse_call.h"
#include "tensorflow/core/framework/attr_value.pb.h"
#include "xla/lent_tables.h"

namespace blocksparse {

struct OpKind {
  const char* name;
  bs_pass pass;
  bool is_fused;
};

inline constexpr OpKind kFprop = {"BlocksparseFprop", BS_FPROP, false}, kBprop = {"BlocksparseBprop", BS_BPROP, false},
                        kUpdat = {"BlocksparseUpdat", BS_UPDAT, false},
                        kFusedFprop = {"BlocksparseFusedFprop", BS_FPROP, true},
                        kFusedBprop = {"BlocksparseFusedBprop", BS_BPROP, true};

// Calls visit(OpTag<kind>) for each op, where `kind` is a constant: TensorFlow's registries take plain functions.
template <const OpKind& kKind>
struct OpTag {
  static constexpr const OpKind& kind = kKind;
};

template <typename Visit>
bool ForEachOp(Visit visit) {
  visit(OpTag<kFprop>{}), visit(OpTag<kBprop>{}), visit(OpTag<kUpdat>{});
  visit(OpTag<kFusedFprop>{}), visit(OpTag<kFusedBprop>{});
  return true;
}

inline constexpr int kImageSizeInput = 2;  // of the ops whose pass is BS_BPROP

using Convolution = std::unique_ptr<bs_convolution, decltype(&bs_convolution_destroy)>;

class Node {
 public:
  // `find` gives a name's AttrValue or null, which must outlive this. GetAttr would copy megabytes of tables.
  using Find = std::function<const tensorflow::AttrValue*(const char* name)>;
  absl::Status Read(const OpKind& kind, const Find& find);

  bs_convolution_spec spec() const { return {channel_tables_, image_tables_, route_tables_, &window_}; }
  absl::Status Create(Convolution& convolution) const;

  // All that the attributes say: no tensors, threads or stream.
  const bs_call& call() const { return call_; }
  bool prepares() const { return prepares_; }
  int64_t input_holders() const { return input_holders_; }
  bool is_pointwise() const {
    return std::all_of(window_.filter_size, window_.filter_size + 3, [](int64_t taps) { return taps == 1; });
  }

  // Where an input goes in a call. Null for `image_size`.
  bs_tensor* TensorOf(int input, bs_call& call) const;
  // The inputs that hold the filter and the vectors.
  const std::vector<int>& weight_inputs() const { return weight_inputs_; }

 private:
  // A bs_vector, or one of these.
  enum Role { kSource = BS_VECTOR_COUNT, kOperand, kResidual, kImageSize };
  class Attributes;

  absl::Status ReadTables(const std::string& attribute, bs_bytes& tables);
  absl::Status ReadWindow(Attributes& attributes);
  absl::Status ReadBias(Attributes& attributes);
  absl::Status ReadEpilogue(Attributes& attributes);

  bs_bytes channel_tables_{}, image_tables_{}, route_tables_{};
  std::vector<LentTables::Tables> lent_;
  bs_window window_{};
  bs_call call_{};
  bool prepares_ = false;
  int64_t input_holders_ = 1;
  std::vector<int> roles_, weight_inputs_;
};

// A size may be BS_UNKNOWN. The core refuses a dtype that it does not have.
bs_tensor Describe(tensorflow::DataType type, absl::Span<const int64_t> shape, void* data = nullptr);

// Tells a BS_BPROP call the size of its result's image, which may hold BS_UNKNOWN.
absl::Status SetImageSize(absl::Span<const int64_t> size, bs_call& call);
// The same from the shape and contents of the input `image_size`.
absl::Status SetImageSize(absl::Span<const int64_t> shape, const void* numbers, bs_call& call);

}  // namespace blocksparse
