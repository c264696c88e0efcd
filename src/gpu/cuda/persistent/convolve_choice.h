// A way to run the forward pass or the input gradient: a cut of the strips into panels, and each panel's tasks dealt to
// the warps.
#pragma once

#include "gpu/cuda/persistent/choose.h"

namespace blocksparse::cuda::persistent {

inline int32_t sector_of(const Half& half) { return half.column * 8 / kSectorChannels; }

// What some tasks issue on one group of columns.
struct Work {
  Work& operator+=(const Work& other) {
    tasks += other.tasks, steps += other.steps, fragments += other.fragments, halo_rows += other.halo_rows;
    return *this;
  }
  // Orders tasks, whatever the shape.
  double weight() const { return fragments + steps + 2 * tasks; }

  double tasks = 0, steps = 0, fragments = 0, halo_rows = 0;
};

// A panel whose members are strips.
struct StripPanel : Panel {
  // The warp of each task, as [strip][phase][group of columns].
  std::vector<int32_t> deal(int32_t column_groups, int32_t warps) const;

  std::vector<Work> tasks;  // [strip][phase]
  Work all;
  int32_t widest_step = 0;  // from its first sector to its second, among the panel's
};

class ConvolveCandidate final : public PersistentCandidate {
 public:
  // What a panel's busiest scheduler and busiest warp get.
  struct Busiest {
    Work scheduler, warp;
  };

  using PersistentCandidate::PersistentCandidate;

  // False if it does not fit. `busiest` has a row for each panel.
  bool estimate(const std::vector<Busiest>& busiest, bool keeps_weights);
  std::string explain() const override { return explain_with(join("strips of ", 8 * steps->groups, " results")); }
  std::unique_ptr<const Schedule> schedule(const bs_cuda_context& context) const override;

  int shape_index = 0;
  std::shared_ptr<const std::vector<StripPanel>> panels;
};

}  // namespace blocksparse::cuda::persistent
