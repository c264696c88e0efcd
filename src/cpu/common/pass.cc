#include "cpu/common/pass.h"

#include <utility>

#include "core/error.h"

namespace blocksparse::cpu {
namespace {

char* next_cache_line(void* memory) {
  return static_cast<char*>(memory) + (kCacheLine - reinterpret_cast<uintptr_t>(memory) % kCacheLine);
}

// Starts empty. The tasks of the first call fill it just as they would the scratch, so the packing runs on all threads,
// and a concurrent call waits only for the part that it needs.
struct PreparedWeights {
  PreparedWeights(std::shared_ptr<const ChannelPlan> channel_plan, const WeightLayout& layout)
      : channels(std::move(channel_plan)),
        counters(new Counter[layout.parts]()),
        memory(new char[kCacheLine + layout.bytes]) {}

  const std::shared_ptr<const ChannelPlan> channels;  // so that no other map gets the address that is in the key
  const std::unique_ptr<Counter[]> counters;
  const std::unique_ptr<char[]> memory;
};

}  // namespace

Pass::Pass(const Request& request, const TaskGrid& tasks)
    : call_(request.call),
      grid_(request.grid),
      common_(request.common),
      tasks_(tasks),
      plan_(request.plan),
      isa_(request.isa) {}

void Pass::reserve(Sections workspace, const WeightLayout& weights) {
  workspace_ = std::move(workspace);
  weights_ = weights;
  const int64_t weight_sets = weights.is_private ? 0 : call_.pass == BS_UPDAT ? tasks_.splits : 1;
  scratch_ = {call_.pass == BS_UPDAT ? 0 : int64_t{2} * (grid_.result_channels + common_.lanes) * common_.real_bytes,
              weights.parts * int64_t{sizeof(Counter)}, tasks_.workers * int64_t{kCacheLine},
              tasks_.workers * workspace_.bytes(), weight_sets * round_up(weights.bytes, kCacheLine)};
}

bool Pass::run(const Tensors& tensors, const bs_threads* threads) const {
  char* scratch = next_cache_line(tensors.scratch);
  char* weights = scratch_.find(scratch, kWeights);
  Counter* counters = scratch_.find<Counter>(scratch, kCounters);
  std::shared_ptr<const PreparedWeights> prepared;
  if (tensors.prepared && call_.pass != BS_UPDAT) {
    const Cache::Key key{reinterpret_cast<intptr_t>(plan_.channels.get()),
                         plan_.image_grid(call_.pass).taps(),
                         grid_.forward,
                         static_cast<int>(isa_.id),
                         call_.dtype,
                         reinterpret_cast<intptr_t>(weights_.kernels),
                         weights_.details[0],
                         weights_.details[1],
                         weights_.details[2],
                         weights_.details[3]};
    prepared = tensors.prepared->get<PreparedWeights>(key, plan_.channels, weights_);
    weights = next_cache_line(prepared->memory.get());
    counters = prepared->counters.get();
  } else {
    for (int64_t part = 0; part < weights_.parts; ++part) new (counters + part) Counter(0);
  }

  const Epilogue epilogue = call_.pass == BS_UPDAT ? Epilogue{}
                                                   : common_.prepare_epilogue(tensors.epilogue, grid_.result_channels,
                                                                              scratch_.find(scratch, kEpilogue));
  constexpr int64_t kCanaryFloats = kLineFloats;
  float* canaries = scratch_.find<float>(scratch, kCanaries);
  std::fill_n(canaries, tasks_.workers * kCanaryFloats, 0.0f);
  struct alignas(kCacheLine) Last {
    int64_t task = -1;
  };
  std::vector<Last> lasts(tasks_.workers);
  run_tasks(threads, tasks_.workers, tasks_.groups * tasks_.splits * tasks_.slices, [&](int worker, int64_t slice) {
    const int64_t task = slice / tasks_.slices;
    const int64_t group = tasks_.is_in_order_of_splits ? task % tasks_.groups : task / tasks_.splits;
    const int64_t split = tasks_.is_in_order_of_splits ? task / tasks_.groups : task % tasks_.splits;
    run_task({tensors.source, tensors.operand, tensors.result, epilogue, weights, counters, prepared != nullptr, group,
              split, slice % tasks_.slices, std::exchange(lasts[worker].task, task) == task,
              scratch_.find(scratch, kWorkspaces) + worker * workspace_.bytes(), canaries + worker * kCanaryFloats});
  });
  return std::all_of(canaries, canaries + tasks_.workers * kCanaryFloats, [](float lane) { return lane == 0; });
}

bool Pass::reduce_partial_sums(const Task& task, int64_t part, int64_t first_real, int64_t reals) const {
  if (++task.counters[part] < tasks_.splits) return false;
  const int64_t at = first_real * common_.real_bytes;
  for (int64_t split = 1; split < tasks_.splits; ++split) {
    common_.add(partial_sum(task, split) + at, partial_sum(task, 0) + at, reals);
  }
  return true;
}

std::string Pass::explain() const {
  const bool is_split_k = call_.pass == BS_UPDAT && tasks_.splits > 1;
  return join(pass_name(call_.pass), " on ", isa_.name, " by ", describe(), "; ", tasks_.groups, " groups in ",
              tasks_.groups * tasks_.splits, " tasks on ", tasks_.workers, " threads",
              tasks_.slices > 1 ? join(", in ", tasks_.slices, " slices each") : "",
              is_split_k ? join(", with ", tasks_.splits, " split-K partial sums") : "",
              weights_.is_private ? ", with private weights; " : "; ", scratch_bytes(), " bytes of scratch");
}

}  // namespace blocksparse::cpu
