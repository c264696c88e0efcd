// A call on the CPU, worked out once for each batch size and thread count. An algorithm's driver derives from Pass and
// says how to run one task. The threads, the scratch, the epilogue and the home of the packed weights are settled here.
#pragma once

#include <string>

#include "cpu/common/parallel.h"
#include "cpu/common/parts.h"
#include "cpu/common/request.h"

namespace blocksparse::cpu {

// A task computes one group of result channels over one split of the positions.
//
// The filter gradient sums over the positions, so each split has a split-K partial sum of its own, and the task that
// finishes last adds them in a fixed order. There the splits must not depend on the number of threads.
//
// Threads run at different speeds, so a few long tasks end far apart. An algorithm may cut each task into slices, which
// share what the first one leaves in the workspace. Only an idle thread that takes some over has to set up again.
struct TaskGrid {
  int64_t groups, splits;
  int32_t workers;
  int64_t slices = 1;
  // Tasks come split after split, rather than group after group, so that a thread's own run of them is some whole
  // pixels. Threads that write different channels of the same pixels prefetch each other's cache lines.
  bool is_in_order_of_splits = false;
};

// An algorithm's packed weights, or one partial sum of their gradient.
struct WeightLayout {
  int64_t parts, bytes;  // each part is packed, or finished, in one go
  // Whether each task packs or sums one part at a time in its workspace, where it stays in the cache.
  bool is_private;
  // All that the order of the weights depends on besides the map, the filter's size, the direction, the instruction
  // set and the dtype. The first is the address of one of the algorithm's tables of kernels.
  const void* kernels;
  std::array<int64_t, 4> details;
};

struct Task {
  const void *source, *operand;
  void* result;
  const Epilogue& epilogue;
  // Either in the scratch, or prepared: kept from call to call. A part's counter tells whether it has been packed
  // (`do_once`), or how many of its partial sums are done.
  char* weights;
  Counter* counters;
  bool are_weights_prepared;

  int64_t group, split, slice;
  bool is_set_up;  // this thread's last slice was of the same task
  char* workspace;
  // A vector of zeros. An algorithm with a transform adds zero times its sums, so that it turns into NaN if any of them
  // is not finite.
  float* canary;
};

class Pass {
 public:
  // For a batch that is not empty. The pass must not outlive the plan.
  static std::shared_ptr<const Pass> of(const bs_plan& plan, const Problem& call, int32_t threads);
  virtual ~Pass() = default;

  size_t scratch_bytes() const { return kCacheLine + scratch_.bytes(); }
  // False if a transform met a NaN or an infinity, and so may have spread it to results that do not depend on it.
  [[nodiscard]] bool run(const Tensors& tensors, const bs_threads* threads) const;
  std::string explain() const;
  // Whether it mixes neighbouring positions, as Winograd's algorithms do. If not, it computes plain sums.
  virtual bool has_transform() const { return false; }
  // Whether the residual may be the result itself: each element is read before it is written, and written once.
  virtual bool takes_residual_in_place() const { return false; }

 protected:
  Pass(const Request& request, const TaskGrid& tasks);

  // The constructor of a driver must call this. A workspace is one thread's scratch.
  void reserve(Sections workspace, const WeightLayout& weights);
  virtual void run_task(const Task& task) const = 0;
  virtual std::string describe() const = 0;  // the algorithm and its tiling

  template <typename T = char>
  T* in_workspace(const Task& task, int section) const {
    return workspace_.find<T>(task.workspace, section);
  }
  bool has_private_weights(const Task& task) const { return weights_.is_private && !task.are_weights_prepared; }
  char* partial_sum(const Task& task, int64_t split) const {
    return task.weights + split * round_up(weights_.bytes, kCacheLine);
  }
  // Counts this task's partial sum of a part as done. If it was the last, adds them all to the first and returns true.
  bool reduce_partial_sums(const Task& task, int64_t part, int64_t first_real, int64_t reals) const;
  // Tasks of the same group start at different ones of its `count` parts, and so share the packing.
  int64_t part_in_turn(const Task& task, int64_t turn, int64_t count) const {
    return (turn + task.split * count / tasks_.splits) % count;
  }

  const Problem call_;
  const ChannelGrid& grid_;
  const CommonKernels& common_;
  const TaskGrid tasks_;

 private:
  enum ScratchSection { kEpilogue, kCounters, kCanaries, kWorkspaces, kWeights };

  const bs_plan& plan_;
  const Isa& isa_;
  WeightLayout weights_{};
  Sections workspace_, scratch_;
};

}  // namespace blocksparse::cpu
