// One op in an XLA executable. xla_kernel.cc describes it in a custom call, and xla_handlers.cc runs it.
//
// The description holds the op's attributes and shapes, and no address, so it means the same in any process.
#ifndef BLOCKSPARSE_TENSORFLOW_XLA_CALL_H_
#define BLOCKSPARSE_TENSORFLOW_XLA_CALL_H_

#include <string>
#include <string_view>

#include "plans.h"

namespace tensorflow {
class NodeDef;
}

namespace blocksparse {

// The custom call's operands are the source, the operand and any bias. Its one attribute is the description.
inline constexpr char kXlaTarget[] = "blocksparse_convolution", kXlaAttribute[] = "description";

struct XlaCall {
  // The text needs no escapes.
  static absl::StatusOr<std::string> Describe(const tensorflow::NodeDef& node, bs_pass pass, const CallShapes& shapes);
  // Validates the tables, and the shapes against them.
  static absl::StatusOr<XlaCall> From(std::string_view description);

  Plan plan;
  bs_call call;
  CudnnOptions cudnn;
  bool has_routes;
};

// Only the first call does anything.
absl::Status RegisterXlaHandlers();

}  // namespace blocksparse

#endif  // BLOCKSPARSE_TENSORFLOW_XLA_CALL_H_
