#include "gpu/tuner.h"

#include <cmath>
#include <cstring>

#include "gpu/choice_files.h"
#include "gpu/cudnn/engines.h"
#include "gpu/journal.h"
#include "gpu/own_kernels.h"
#include "gpu/trial.h"

namespace blocksparse::gpu {
namespace {

// For our kernels, and as much again for cuDNN, which keeps a layer's three passes and their cost models within a
// second.
constexpr float kMostMilliseconds = 100;
constexpr float kTimedMilliseconds = 0.25f, kLongMilliseconds = 2;
constexpr int kMostTimedRuns = 12, kRounds = 2;
// Twice what an H100's multiprocessor reaches in 16 bits, as a B200's does.
constexpr double kMostFlopsInMillisecond = 2 * 4096 * 2e6;

std::atomic<bool> skips_checks{false};

uint32_t case_of(const Tensors& tensors) {
  const bs_epilogue& epilogue = tensors.epilogue;
  uint32_t bits = epilogue.activation << 2 | epilogue.vector_dtype;
  for (const void* part : {epilogue.scale, epilogue.bias, epilogue.residual}) bits = bits << 1 | (part != nullptr);
  for (const void* tensor : {tensors.source, tensors.operand, epilogue.residual}) bits = bits << 1 | is_aligned(tensor);
  return bits << 2 | is_aligned(tensors.result) << 1 | (tensors.prepared != nullptr);
}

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
                   context.cudnn_prefer, request.allow_tf32, case_of(tensors));
  if (request.plan.routes) question += join(' ', digest(request.plan.routes->store.bytes()));
  if (entrants.back().is_cudnn) question += join(' ', cudnn::library_version());
  for (const Entrant& entrant : entrants) question += '\n' + entrant.line;
  return question;
}

std::string describe_layer(const cuda::Request& request) {
  const Sizes& sizes = request.plan.channels->sizes;
  const Table<AxisRow>& axes = request.plan.image.mpq.axes;
  return join(sizes.in_channels, " to ", sizes.out_channels, " channels with a filter of ", axes[0].filter_size, "x",
              axes[1].filter_size, "x", axes[2].filter_size, " on ", request.problem.batch, " images of ",
              axes[0].source_size, "x", axes[1].source_size, "x", axes[2].source_size);
}

void warn_of_plain_kernel(const cuda::Request& request, bool is_capturing) {
  if (request.plan.has_warned_of_plain_kernel.exchange(true)) return;
  const char* cause = is_capturing ? "a graph captures it before any call like it has run; make one such call first"
                                   : "the GPU has no room to check a faster one; later calls try again";
  journal().warnings.push_back({BS_FALLBACK, join("blocksparse: the layer of ", describe_layer(request),
                                                  " runs on the plain kernel, which is slow, since ", cause)});
}

}  // namespace

// Checks and times entrants for one call, in a trial that it sets up when it first needs one. The tuner is locked.
class Tuner::Judge {
 public:
  Judge(const Tuner& tuner, const Tensors& tensors, const bs_cuda_context& context)
      : tuner_(tuner), tensors_(tensors), context_(context) {}

  // False during a capture, and once the device has had no room for the trial.
  bool can_check() const { return has_room_ && !cuda::is_capturing(context_.stream); }

  // The entrant's contender if it passes, or else null. Throws if it cannot be made, or has no room for its scratch.
  std::shared_ptr<const Contender> admit(const Entrant& entrant) {
    if (skips_checks || entrant.is_plain) return entrant.make(context_);
    const auto contender = check(entrant);
    if (contender) record(entrant, NAN, "");
    return contender;
  }

  // The same where an entrant that cannot be had is just passed over.
  std::shared_ptr<const Contender> try_to_admit(const Entrant& entrant) {
    std::shared_ptr<const Contender> contender;
    attempt([&] { contender = admit(entrant); });
    return contender;
  }

  Choice race(const std::vector<Entrant>& entrants) {
    const double flops_in_millisecond = kMostFlopsInMillisecond * tuner_.request_.device.multiprocessors;
    Choice winner;
    float least = INFINITY, spent_on[2] = {};
    if (!start_trial()) return winner;
    for (const Entrant& entrant : entrants) {
      float& spent = spent_on[entrant.is_cudnn];
      if ((spent >= kMostMilliseconds && !entrant.is_leading) || entrant.flops / flops_in_millisecond > least) continue;
      const auto enter = [&] {
        const auto contender = check(entrant);
        float time = NAN;
        // A race between threads may show only now and then, so the timed runs' result is inspected too.
        const auto time_it = [&] { return time = least_milliseconds(*contender, least), trial_->inspect(); };
        if (!contender || !passes(entrant, time_it)) return;
        record(entrant, time, "");
        if (time < least) least = time, winner = {entrant.line, contender, entrant.is_cudnn};
      };
      // The stream is idle, so its clock also counts the host's work on tables and engines.
      const float taken = cuda::milliseconds_of(context_.stream, [&] { attempt(enter); });
      if (!tuner_.faults_.count(entrant.line)) spent += taken;  // or one that stalls would use up the others' time
    }
    return winner;
  }

  bool has_lacked_room = false;

 private:
  bool start_trial() {
    if (trial_ || !can_check()) return trial_.has_value();
    try {
      trial_.emplace(tuner_.request_, tensors_, context_, *tuner_.plain(context_).contender);
    } catch (const Error& error) {
      if (error.status != BS_OUT_OF_MEMORY) throw;
      has_room_ = false, has_lacked_room = true;
    }
    return has_room_;
  }

  std::shared_ptr<const Contender> check(const Entrant& entrant) {
    if (tuner_.faults_.count(entrant.line) || !start_trial()) return nullptr;
    std::shared_ptr<const Contender> contender;
    try {
      contender = entrant.make(context_);
    } catch (const Error& error) {
      if (error.status == BS_UNAVAILABLE) throw;  // as for an engine that cuDNN does not have
      passes(entrant, []() -> std::string { throw; });
      return nullptr;
    }
    return passes(entrant, [&] { return trial_->check(*contender); }) ? contender : nullptr;
  }

  // Drops the entrant for good if `find_fault` names one, or fails for any cause but a lack of memory.
  template <typename FindFault>
  bool passes(const Entrant& entrant, FindFault find_fault) {
    std::string fault;
    try {
      fault = find_fault();
    } catch (const Error& error) {
      if (error.status == BS_OUT_OF_MEMORY) throw;
      fault = error.what();
      if (guarded([&] { cuda::synchronize(context_.stream); }) != BS_OK) {
        fail(BS_INTERNAL, "the GPU failed while it ran \"", entrant.line,
             "\", and this process can no longer use it: ", fault,
             ". BLOCKSPARSE_CUDA_KERNEL=fma keeps to the plain kernel");
      }
    }
    if (fault.empty()) return true;
    tuner_.faults_[entrant.line] = fault;
    record(entrant, NAN, fault);
    journal().warnings.push_back(
        {BS_DROPPED_CANDIDATE, join("blocksparse: dropped \"", entrant.line, "\" for the layer of ",
                                    describe_layer(tuner_.request_), ", since in a trial on random data ", fault)});
    return false;
  }

  template <typename Body>
  void attempt(Body body) {
    try {
      body();
    } catch (const Error& error) {
      if (error.status != BS_OUT_OF_MEMORY && error.status != BS_UNAVAILABLE) throw;
      has_lacked_room |= error.status == BS_OUT_OF_MEMORY;
    }
  }

  // Of one run. A contender that is clearly behind the leader is not timed further.
  float least_milliseconds(const Contender& contender, float of_leader) {
    float least = trial_->milliseconds(contender, 1);
    if (least > kLongMilliseconds || least > 1.3f * of_leader + 0.01f) return least;
    const int runs = std::clamp<float>(kTimedMilliseconds / std::max(least, 1e-3f), 1, kMostTimedRuns);
    for (int round = 0; round < kRounds; ++round) least = std::min(least, trial_->milliseconds(contender, runs));
    return least;
  }

  static void record(const Entrant& entrant, float milliseconds, std::string fault) {
    std::replace(fault.begin(), fault.end(), '\n', ' ');
    const std::string nanoseconds = std::isnan(milliseconds) ? "" : std::to_string(std::llround(milliseconds * 1e6));
    journal().trials += join(entrant.line, '\t', nanoseconds, '\t', fault, '\n');
  }

  const Tuner& tuner_;
  const Tensors& tensors_;
  const bs_cuda_context& context_;
  std::optional<Trial> trial_;
  bool has_room_ = true;
};

bool is_tuning_allowed() {
  const char* setting = std::getenv("BLOCKSPARSE_CUDA_TUNING");
  if (!setting || !*setting || std::strcmp(setting, "1") == 0) return true;
  require(std::strcmp(setting, "0") == 0, "BLOCKSPARSE_CUDA_TUNING must be 0 or 1, got \"", setting, '"');
  return false;
}

void skip_checks(bool is_skipping) { skips_checks = is_skipping; }

Tuner::Tuner(const bs_plan& plan, const Problem& problem, const bs_cuda_context& context)
    : request_{plan, problem, cuda::device_facts().description, context.allow_tf32 != 0} {}

Tuner::Choice Tuner::fastest(const Tensors& tensors, const bs_cuda_context& context,
                             const ListEntrants& list_entrants) const {
  const std::lock_guard<std::mutex> lock(mutex_);
  std::optional<Choice>& known = records_[case_of(tensors)].fastest;
  if (known) return *known;
  Judge judge(*this, tensors, context);
  if (!judge.can_check()) return {};
  const std::vector<Entrant> entrants = list_entrants(request_);
  if (entrants.size() < 2) return known.emplace();

  // A file spares the timing but not the check, so nothing that it holds can make a result wrong.
  const std::string question = question_of(request_, tensors, context, entrants), remembered = recall_choice(question);
  for (const Entrant& entrant : entrants) {
    if (entrant.line != remembered) continue;
    const Choice choice{remembered, judge.try_to_admit(entrant), entrant.is_cudnn};
    if (choice.contender) return note_scratch(*(known = choice));
  }
  const Choice winner = judge.race(entrants);
  if (!judge.can_check()) return {};
  // Another process may have more room.
  if (winner.contender && !judge.has_lacked_room) remember_choice(question, winner.line);
  return note_scratch(*(known = winner));
}

Tuner::Choice Tuner::if_passed(const Entrant& entrant, const Tensors& tensors, const bs_cuda_context& context) const {
  const std::lock_guard<std::mutex> lock(mutex_);
  Choice& known = records_[case_of(tensors)].passed[entrant.line];
  if (!known.contender) known = {entrant.line, Judge(*this, tensors, context).admit(entrant), entrant.is_cudnn};
  return note_scratch(known);
}

Tuner::Choice Tuner::cheapest(const Tensors& tensors, const bs_cuda_context& context) const {
  const std::lock_guard<std::mutex> lock(mutex_);
  std::optional<Choice>& known = records_[case_of(tensors)].cheapest;
  if (known) return *known;
  Judge judge(*this, tensors, context);
  std::string last_fault;
  for (const auto& candidate : usable_candidates(request_, tensors)) {
    const Entrant entrant = entrant_of(candidate);
    Choice choice{entrant.line, nullptr};
    try {
      choice.contender = judge.admit(entrant);
    } catch (const Error& error) {
      if (error.status != BS_OUT_OF_MEMORY || entrant.is_plain || is_kernel_forced()) throw;
    }
    if (choice.contender) return note_scratch(*(known = choice));
    // Going on past one that is only short of room would make the choice depend on the memory that is free.
    if (!faults_.count(entrant.line)) {
      warn_of_plain_kernel(request_, cuda::is_capturing(context.stream));
      return note_scratch(plain(context));
    }
    last_fault = faults_[entrant.line];
  }
  fail(BS_UNAVAILABLE, "the forced kernel cannot run this call: in a trial on random data ", last_fault);
}

const Tuner::Choice& Tuner::plain(const bs_cuda_context& context) const {
  if (!plain_.contender) {
    const Entrant entrant = entrant_of(plain_candidate(request_));
    plain_ = {entrant.line, entrant.make(context)};
  }
  return plain_;
}

const Tuner::Choice& Tuner::note_scratch(const Choice& choice) const {
  if (choice.contender) scratch_bytes_ = std::max<int64_t>(scratch_bytes_, choice.contender->scratch_bytes());
  return choice;
}

}  // namespace blocksparse::gpu
