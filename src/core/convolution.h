// A convolution and its plans: the one that Python made, or else those derived for the latest image sizes.
#pragma once

#include <optional>

#include "core/shapes.h"
#include "cpu/int8/convolution.h"

namespace blocksparse {

std::string_view view_of(const bs_bytes& bytes);

}  // namespace blocksparse

struct bs_convolution {
 public:
  explicit bs_convolution(const bs_convolution_spec& spec);

  // Null unless it was made of int8 tables. The other methods are then errors.
  const blocksparse::cpu::int8::Convolution* int8() const { return int8_ ? &*int8_ : nullptr; }
  const blocksparse::Shapes& shapes() const;

  // Shared, because a call may still be running on a plan that the cache has dropped.
  std::shared_ptr<const bs_plan> plan_for(const blocksparse::ImageSize& input_size) const;

 private:
  static constexpr size_t kDerivedPlans = 16;

  std::shared_ptr<const blocksparse::ChannelPlan> channels_;
  std::shared_ptr<const bs_plan> only_plan_;  // or null
  std::optional<blocksparse::Shapes> shapes_;
  std::optional<blocksparse::cpu::int8::Convolution> int8_;
  std::string route_tables_;  // for plans that are yet to be derived
  blocksparse::Cache derived_{kDerivedPlans};
};
