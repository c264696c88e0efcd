#include "xla_call.h"

#include <utility>

#include "absl/strings/escaping.h"
#include "errors.h"
#include "node.h"
#include "tensorflow/core/framework/node_def.pb.h"
#include "tensorflow/core/lib/strings/proto_serialization.h"

namespace blocksparse {
namespace {

// A description is a NodeDef in base 64, with these attributes beside the op's own.
constexpr char kPass[] = "pass";
constexpr std::pair<const char*, Shape CallShapes::*> kShapes[] = {{"source_shape", &CallShapes::source},
                                                                   {"operand_shape", &CallShapes::operand},
                                                                   {"bias_shape", &CallShapes::bias},
                                                                   {"image_size", &CallShapes::image_size}};

}  // namespace

absl::StatusOr<std::string> XlaCall::Describe(const tensorflow::NodeDef& node, bs_pass pass, const CallShapes& shapes) {
  // Equal calls get equal text, whatever their nodes' names and notes, so that XLA can merge them.
  tensorflow::NodeDef described;
  auto& attributes = *described.mutable_attr();
  for (const auto& [name, value] : node.attr()) {
    if (name[0] != '_') attributes[name] = value;
  }
  attributes[kPass].set_i(pass);
  for (const auto& [name, member] : kShapes) {
    if (const Shape& shape = shapes.*member) {
      attributes[name].mutable_list()->mutable_i()->Add(shape->begin(), shape->end());
    }
  }
  std::string bytes;
  if (!tensorflow::SerializeToStringDeterministic(described, &bytes)) {
    return Invalid("the plan's tables are too large for XLA");
  }
  return absl::Base64Escape(bytes);
}

absl::StatusOr<XlaCall> XlaCall::From(std::string_view description) {
  std::string bytes;
  tensorflow::NodeDef node;
  const auto find = [&node](const char* name) {
    const auto found = node.attr().find(name);
    return found == node.attr().end() ? nullptr : &found->second;
  };
  if (!absl::Base64Unescape(description, &bytes) || !node.ParseFromString(bytes) || !find(kPass) || !find("T")) {
    return Invalid("the description of the custom call ", kXlaTarget, " is damaged");
  }
  const auto pass = static_cast<bs_pass>(find(kPass)->i());
  CallShapes shapes;
  for (const auto& [name, member] : kShapes) {
    if (const auto* value = find(name)) shapes.*member = Dimensions(value->list().i().begin(), value->list().i().end());
  }

  BS_DEFINE_OR_RETURN(attributes, ReadAttributes(pass, find));
  BS_DEFINE_OR_RETURN(dtype, CoreType(find("T")->type()));
  BS_DEFINE_OR_RETURN(plans, Plans::Create(attributes));
  BS_DEFINE_OR_RETURN(sizes, plans->convolution().Measure(pass, shapes));
  BS_DEFINE_OR_RETURN(plan, plans->For(sizes));
  const bs_call call = {pass, dtype, attributes.layout, attributes.activation, sizes.batch};
  return XlaCall{plan, call, attributes.cudnn, plans->has_routes()};
}

}  // namespace blocksparse
