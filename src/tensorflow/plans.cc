#include "plans.h"

#include <algorithm>

#include "errors.h"

namespace blocksparse {
namespace {

// Takes ownership of `plan`.
absl::StatusOr<Plan> WithRoutes(bs_plan* plan, std::string_view route_tables) {
  Plan owned(plan, bs_plan_destroy);
  BS_RETURN_IF_ERROR(FromCore(bs_plan_set_routes(plan, route_tables.data(), route_tables.size())));
  return owned;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Plans>> Plans::Create(const Attributes& attributes) {
  BS_DEFINE_OR_RETURN(convolution, Convolution::Create(attributes));
  const std::string_view channels = attributes.channel_tables, image = attributes.image_tables;
  Plan fixed;
  if (!image.empty()) {
    bs_plan* plan = nullptr;
    BS_RETURN_IF_ERROR(FromCore(bs_plan_create(channels.data(), channels.size(), image.data(), image.size(), &plan)));
    BS_DEFINE_OR_RETURN(routed, WithRoutes(plan, attributes.route_tables));
    fixed = std::move(routed);
    BS_RETURN_IF_ERROR(convolution.RestrictTo(plan));
  }
  return std::unique_ptr<Plans>(new Plans(convolution, attributes, std::move(fixed)));
}

absl::StatusOr<Plan> Plans::For(const CallSizes& sizes) {
  if (fixed_) return fixed_;

  // Deriving under the lock makes threads that meet a new size together do the work once.
  const std::lock_guard<std::mutex> lock(mutex_);
  auto entry = std::find_if(derived_.begin(), derived_.end(),
                            [&](const Derived& derived) { return derived.input_size == sizes.input_size; });
  if (entry == derived_.end()) {
    const auto axes = convolution_.window().Axes(sizes.input_size, sizes.output_size);
    bs_plan* plan = nullptr;
    BS_RETURN_IF_ERROR(FromCore(bs_plan_derive(channel_tables_.data(), channel_tables_.size(), axes.data(), &plan)));
    BS_DEFINE_OR_RETURN(routed, WithRoutes(plan, route_tables_));
    if (derived_.size() == kMaxDerived) derived_.pop_back();
    entry = derived_.insert(derived_.end(), {sizes.input_size, std::move(routed)});
  }
  std::rotate(derived_.begin(), entry, entry + 1);
  return derived_.front().plan;
}

}  // namespace blocksparse
