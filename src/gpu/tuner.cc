#include "gpu/tuner.h"

#include <cmath>
#include <cstring>

#include "gpu/choice_files.h"
#include "gpu/cuda/common/runtime.h"

namespace blocksparse::gpu {
namespace {

constexpr size_t kMostFinalists = 40, kOfEachKernel = 2;
constexpr double kDearestFinalist = 2.5;  // times the cheapest estimate
constexpr float kMostMilliseconds = 500;  // after which no further finalist starts
constexpr float kTimedMilliseconds = 0.25f;
constexpr int kMostTimedRuns = 12, kRounds = 2;
constexpr int kMicrosecondsToQueue = 25;  // a call, with room to spare

thread_local std::string last_line;

// The cheapest few of each kernel come first, so that a model that misjudges a whole kernel cannot crowd it out.
cuda::Candidates finalists_of(const cuda::Candidates& ranked, bool may_time) {
  if (!may_time) return {ranked[0]};
  cuda::Candidates leading, others;
  for (const auto& candidate : ranked) {
    if (candidate->cycles > kDearestFinalist * ranked[0]->cycles) break;
    const auto is_kin = [&](const auto& other) { return other->kernel == candidate->kernel; };
    (size_t(std::count_if(leading.begin(), leading.end(), is_kin)) < kOfEachKernel ? leading : others)
        .push_back(candidate);
  }
  leading.insert(leading.end(), others.begin(), others.end());
  leading.resize(std::min(leading.size(), kMostFinalists));
  return leading;
}

std::shared_ptr<const cuda::Candidate> cheapest_for_any_alignment(const cuda::Candidates& ranked) {
  const auto found = std::find_if(ranked.begin(), ranked.end(), [](auto& own) { return !own->needs_alignment; });
  return found == ranked.end() ? nullptr : *found;
}

bool is_aligned(const Tensors& tensors, bool is_updat) {
  const auto address = [](const void* tensor) { return reinterpret_cast<uintptr_t>(tensor); };
  return (address(tensors.source) | address(is_updat ? tensors.operand : tensors.result) |
          address(tensors.epilogue.residual)) %
             16 ==
         0;
}

// The stream is held up while the calls are queued, or a short kernel would only show how fast the host launches.
float milliseconds_per_run(const cuda::Schedule& schedule, const Tensors& tensors, void* stream, int runs) {
  cuda::pause_on(stream, runs * kMicrosecondsToQueue);
  return cuda::milliseconds_of(stream,
                               [&] {
                                 for (int run = 0; run < runs; ++run) schedule.run(tensors, stream);
                               }) /
         runs;
}

// Of one run. A schedule that is clearly slower than `to_beat` is not timed further.
float least_milliseconds(const cuda::Schedule& schedule, const Tensors& tensors, void* stream, float to_beat) {
  schedule.run(tensors, stream);  // loads its kernels
  const float once = milliseconds_per_run(schedule, tensors, stream, 1);
  if (once > 1.3f * to_beat + 0.01f) return once;
  const int runs = std::clamp<float>(kTimedMilliseconds / std::max(once, 1e-3f), 1, kMostTimedRuns);
  float least = INFINITY;
  for (int round = 0; round < kRounds; ++round) {
    least = std::min(least, milliseconds_per_run(schedule, tensors, stream, runs));
  }
  return least;
}

}  // namespace

bool is_tuning_allowed() {
  const char* setting = std::getenv("BLOCKSPARSE_CUDA_TUNING");
  if (!setting || !*setting || std::strcmp(setting, "1") == 0) return true;
  require(std::strcmp(setting, "0") == 0, "BLOCKSPARSE_CUDA_TUNING must be 0 or 1, got \"", setting, '"');
  return false;
}

const std::string& last_choice() { return last_line; }

TunedSchedule::TunedSchedule(const cuda::Request& request, const cuda::Candidates& ranked,
                             const bs_cuda_context& context, bool may_time)
    : context_(context),
      is_updat_(request.problem.pass == BS_UPDAT),
      scratch_bytes_(scratch_bytes_of(ranked, may_time)),
      finalists_(finalists_of(ranked, may_time)),
      for_any_alignment_(cheapest_for_any_alignment(ranked)) {
  if (finalists_.size() > 1) {
    const std::hash<std::string_view> digest;
    question_ = join(cuda::device_identity(), ' ', cuda::architectures(), ' ',
                     digest(request.plan.channels->store.bytes()), ' ', digest(request.plan.image.store.bytes()), ' ',
                     request.problem.dtype, ' ', request.problem.layout, ' ', request.problem.batch);
    for (const auto& candidate : finalists_) question_ += join('\n', candidate->explain(), ' ', candidate->cycles);
    const std::string remembered = recall_choice(question_);
    const auto found =
        std::find_if(finalists_.begin(), finalists_.end(), [&](auto& own) { return own->explain() == remembered; });
    if (found != finalists_.end()) finalists_ = {*found};
  }
  first_ = {*finalists_[0], context};
  if (finalists_.size() == 1) chosen_ = first_;
}

size_t TunedSchedule::scratch_bytes_of(const cuda::Candidates& ranked, bool may_time) {
  const auto general = cheapest_for_any_alignment(ranked);
  int64_t most = general ? general->scratch_bytes : 0;
  for (const auto& candidate : finalists_of(ranked, may_time)) most = std::max(most, candidate->scratch_bytes);
  return most;
}

TunedSchedule::Scheduled::Scheduled(const cuda::Candidate& candidate, const bs_cuda_context& context)
    : schedule(candidate.schedule(context)), line(candidate.explain()), needs_alignment(candidate.needs_alignment) {}

void TunedSchedule::run(const Tensors& tensors, void* stream) const {
  const Scheduled& chosen = choose(tensors, stream);
  last_line = chosen.line;
  chosen.schedule->run(tensors, stream);
}

const TunedSchedule::Scheduled& TunedSchedule::choose(const Tensors& tensors, void* stream) const {
  const std::lock_guard<std::mutex> lock(mutex_);
  bs_cuda_context context = context_;
  context.stream = stream;
  const bool suits_all = is_aligned(tensors, is_updat_);
  if (!chosen_.schedule && suits_all && !cuda::is_capturing(stream)) time_finalists(tensors, context);
  const Scheduled& best = chosen_.schedule ? chosen_ : first_;
  if (suits_all || !best.needs_alignment) return best;
  if (!for_any_alignment_)
    fail(BS_UNAVAILABLE, "the forced kernel cannot run this call: its tensors must be aligned to 16 bytes");
  if (!unaligned_.schedule) unaligned_ = {*for_any_alignment_, context};
  return unaligned_;
}

void TunedSchedule::time_finalists(const Tensors& given, const bs_cuda_context& context) const {
  Tensors tensors = given;
  tensors.prepared = nullptr;  // or it would keep every loser's packing
  cuda::synchronize(context.stream);
  Scheduled best = first_;
  float least = INFINITY, spent = 0;
  for (auto next = finalists_.begin(); next != finalists_.end() && spent < kMostMilliseconds; ++next) {
    // The stream is idle, so its clock also counts the host's work on the tables.
    spent += cuda::milliseconds_of(context.stream, [&] {
      try {
        const Scheduled trial = next == finalists_.begin() ? first_ : Scheduled(**next, context);
        const float time = least_milliseconds(*trial.schedule, tensors, context.stream, least);
        if (time < least) least = time, best = trial;
      } catch (const Error& error) {
        if (error.status != BS_OUT_OF_MEMORY) throw;
      }
    });
  }
  chosen_ = best;
  remember_choice(question_, chosen_.line);
}

}  // namespace blocksparse::gpu
