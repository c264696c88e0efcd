#include "gpu/tuner.h"

#include <cmath>
#include <cstring>

#include "gpu/choice_files.h"
#include "gpu/cuda/common/memory.h"
#include "gpu/cudnn/engines.h"

namespace blocksparse::gpu {
namespace {

// For our kernels, and as much again for cuDNN, which keeps a layer's three passes and their cost models within a
// second.
constexpr float kMostMilliseconds = 100;
constexpr float kTimedMilliseconds = 0.25f, kLongMilliseconds = 2;
constexpr int kMostTimedRuns = 12, kRounds = 2;
constexpr int kMicrosecondsToQueue = 50;  // a call, with room to spare
// Twice what an H100's multiprocessor reaches in 16 bits, as a B200's does.
constexpr double kMostFlopsInMillisecond = 2 * 4096 * 2e6;

// False if the body ran out of memory, or cuDNN refused it.
template <typename Body>
bool attempt(bool& has_lacked_room, Body body) {
  try {
    body();
    return true;
  } catch (const Error& error) {
    if (error.status != BS_OUT_OF_MEMORY && error.status != BS_UNAVAILABLE) throw;
    has_lacked_room |= error.status == BS_OUT_OF_MEMORY;
    return false;
  }
}

class Race {
 public:
  Race(const cuda::Request& request, const Tensors& tensors, const bs_cuda_context& context)
      : flops_in_millisecond_(kMostFlopsInMillisecond * request.device.multiprocessors),
        tensors_(tensors),
        context_(context) {
    if (!tensors.scratch) tensors_.scratch_bytes = 0;
    cuda::synchronize(context.stream);
  }

  void enter(const Entrant& entrant) {
    float& spent = spent_[entrant.is_cudnn];
    if ((spent >= kMostMilliseconds && !entrant.is_leading) || entrant.flops / flops_in_millisecond_ > least_) return;
    // The stream is idle, so its clock also counts the host's work on tables and engines.
    spent += cuda::milliseconds_of(context_.stream, [&] {
      attempt(has_lacked_room, [&] {
        const auto contender = entrant.make(context_);
        make_room(contender->scratch_bytes());
        if (const float time = least_milliseconds(*contender); time < least_) {
          least_ = time, winner = {entrant.line, contender};
        }
      });
    });
  }

  Tuner::Choice winner;
  bool has_lacked_room = false;

 private:
  // One allocation serves many, since XLA takes nothing back before the call ends.
  void make_room(size_t bytes) {
    if (bytes <= tensors_.scratch_bytes) return;
    const size_t ample = std::max(bytes, std::min<size_t>(2 * tensors_.scratch_bytes, context_.workspace_byte_limit));
    scratch_.reset();
    tensors_.scratch_bytes = 0;
    tensors_.scratch = (scratch_ = cuda::try_scratch(context_, ample)).get();
    if (!scratch_) fail(BS_OUT_OF_MEMORY, "the GPU has no room for ", ample, " bytes of scratch");
    tensors_.scratch_bytes = ample;
  }

  // Of one run. A contender that is clearly behind is not timed further.
  float least_milliseconds(const Contender& contender) const {
    const Cache prepared;  // or the caller's would keep every loser's packing
    Tensors tensors = tensors_;
    if (tensors.prepared) tensors.prepared = &prepared;
    // The stream is held up while the calls are queued, or a short kernel would only show how fast the host launches.
    const auto time = [&](int runs) {
      cuda::pause_on(context_.stream, runs * kMicrosecondsToQueue);
      const auto queue = [&] {
        for (int run = 0; run < runs; ++run) contender.run(tensors, context_);
      };
      return cuda::milliseconds_of(context_.stream, queue) / runs;
    };
    contender.run(tensors, context_);  // loads its kernels
    float least = time(1);
    if (least > kLongMilliseconds || least > 1.3f * least_ + 0.01f) return least;
    const int runs = std::clamp<float>(kTimedMilliseconds / std::max(least, 1e-3f), 1, kMostTimedRuns);
    for (int round = 0; round < kRounds; ++round) least = std::min(least, time(runs));
    return least;
  }

  const double flops_in_millisecond_;
  Tensors tensors_;
  const bs_cuda_context& context_;
  cuda::DeviceMemory scratch_;
  float least_ = INFINITY, spent_[2] = {};
};

// All that the fastest entrant depends on.
std::string question_of(const cuda::Request& request, const Tensors& tensors, const bs_cuda_context& context,
                        const std::vector<Entrant>& entrants) {
  const std::hash<std::string_view> digest;
  const Problem& problem = request.problem;
  std::string question;
  for (const int64_t number :
       {int64_t{problem.dtype}, int64_t{problem.layout}, problem.batch, context.workspace_byte_limit}) {
    question += join(number, ' ');
  }
  question += join(BS_VERSION, ' ', cuda::device_identity(), ' ', cuda::architectures(), ' ',
                   digest(request.plan.channels->store.bytes()), ' ', digest(request.plan.image.store.bytes()), ' ',
                   context.cudnn_prefer, request.allow_tf32, problem.needs_plain_sums, has_epilogue(tensors),
                   tensors.prepared != nullptr);
  if (request.plan.routes) question += join(' ', digest(request.plan.routes->store.bytes()));
  if (entrants.back().is_cudnn) question += join(' ', cudnn::library_version());
  for (const Entrant& entrant : entrants) question += '\n' + entrant.line;
  return question;
}

Tuner::Choice find_fastest(const cuda::Request& request, const Tensors& tensors, const bs_cuda_context& context,
                           const std::vector<Entrant>& entrants) {
  if (entrants.size() < 2) return {};
  const std::string question = question_of(request, tensors, context, entrants), remembered = recall_choice(question);
  for (const Entrant& entrant : entrants) {
    Tuner::Choice choice{remembered, nullptr};
    bool ignored = false;
    if (entrant.line == remembered && attempt(ignored, [&] { choice.contender = entrant.make(context); }))
      return choice;
  }
  Race race(request, tensors, context);
  for (const Entrant& entrant : entrants) race.enter(entrant);
  // Another process may have more room.
  if (race.winner.contender && !race.has_lacked_room) remember_choice(question, race.winner.line);
  return race.winner;
}

}  // namespace

bool is_tuning_allowed() {
  const char* setting = std::getenv("BLOCKSPARSE_CUDA_TUNING");
  if (!setting || !*setting || std::strcmp(setting, "1") == 0) return true;
  require(std::strcmp(setting, "0") == 0, "BLOCKSPARSE_CUDA_TUNING must be 0 or 1, got \"", setting, '"');
  return false;
}

Tuner::Choice Tuner::choose(const Tensors& tensors, const bs_cuda_context& context,
                            const ListEntrants& list_entrants) const {
  const std::lock_guard<std::mutex> lock(mutex_);
  const Case own{has_epilogue(tensors), tensors.prepared != nullptr};
  if (const auto found = choices_.find(own); found != choices_.end()) return found->second;
  if (cuda::is_capturing(context.stream)) return choices_.empty() ? Choice{} : choices_.begin()->second;
  return choices_[own] = find_fastest(request_, tensors, context, list_entrants(request_));
}

int64_t Tuner::scratch_bytes() const {
  const std::lock_guard<std::mutex> lock(mutex_);
  int64_t most = -1;
  for (const auto& [own, choice] : choices_) {
    if (choice.contender) most = std::max<int64_t>(most, choice.contender->scratch_bytes());
  }
  return most;
}

}  // namespace blocksparse::gpu
