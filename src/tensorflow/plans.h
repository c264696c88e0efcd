// The core's plans for one op: the one that Python made, or else those derived for the latest image sizes.
#ifndef BLOCKSPARSE_TENSORFLOW_PLANS_H_
#define BLOCKSPARSE_TENSORFLOW_PLANS_H_

#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "blocksparse.h"
#include "convolution.h"

namespace blocksparse {

// Shared, because a call may still be running on a plan that the cache has dropped.
using Plan = std::shared_ptr<const bs_plan>;

// Safe to use from many threads. The attributes' tables must outlive it.
class Plans {
 public:
  static absl::StatusOr<std::unique_ptr<Plans>> Create(const Attributes& attributes);

  const Convolution& convolution() const { return convolution_; }

  bool has_routes() const { return !route_tables_.empty(); }

  // `sizes` come from convolution().Measure, and are all known.
  absl::StatusOr<Plan> For(const CallSizes& sizes);

 private:
  struct Derived {
    Sizes input_size;
    Plan plan;
  };
  static constexpr size_t kMaxDerived = 16;

  Plans(const Convolution& convolution, const Attributes& attributes, Plan fixed)
      : convolution_(convolution),
        channel_tables_(attributes.channel_tables),
        route_tables_(attributes.route_tables),
        fixed_(std::move(fixed)) {}

  const Convolution convolution_;
  const std::string_view channel_tables_, route_tables_;
  const Plan fixed_;
  std::mutex mutex_;
  std::vector<Derived> derived_;  // the most recently used first
};

}  // namespace blocksparse

#endif  // BLOCKSPARSE_TENSORFLOW_PLANS_H_
