#include "gpu/dispatch.h"

#include "gpu/cuda/common/graphs.h"
#include "gpu/cuda/common/memory.h"
#include "gpu/cudnn/equivalents.h"
#include "gpu/cudnn/routes.h"
#include "gpu/journal.h"
#include "gpu/own_kernels.h"
#include "gpu/tuner.h"

namespace blocksparse::gpu {
namespace {

std::shared_ptr<const Tuner> tuner_for(const bs_plan& plan, const Problem& problem, const bs_cuda_context& context) {
  const Cache::Key key = cuda::place_of_tables(context, problem.pass, problem.dtype, problem.layout, problem.batch,
                                               context.allow_tf32 != 0, cudnn::preference_of(context),
                                               context.workspace_byte_limit, forced_kernel_key());
  return plan.cache.get<Tuner>(key, plan, problem, context);
}

// A contender refers to its plan, so it must go first.
struct PlanAndContender {
  std::shared_ptr<const bs_plan> plan;
  std::shared_ptr<const Contender> contender;
};

// False if there is no choice.
bool run_choice(const Tuner::Choice& choice, const bs_plan& plan, Tensors tensors, const bs_cuda_context& context) {
  if (!choice.contender) return false;
  // The caller's scratch may have been sized for another way to run the call.
  cuda::DeviceMemory scratch;
  if (const size_t bytes = choice.contender->scratch_bytes(); bytes > (tensors.scratch ? tensors.scratch_bytes : 0)) {
    if (!(scratch = cuda::try_scratch(context, bytes))) {
      fail(BS_OUT_OF_MEMORY, "the GPU has no room for ", bytes, " bytes of scratch");
    }
    tensors.scratch = scratch.get(), tensors.scratch_bytes = bytes;
  }
  cuda::keep_for_graph(context.stream,
                       std::make_shared<PlanAndContender>(PlanAndContender{plan.shared_from_this(), choice.contender}));
  choice.contender->run(tensors, context);
  journal().choice = choice.line;
  return true;
}

bool try_fastest(const Tuner& tuner, const Tensors& tensors, const bs_cuda_context& context) {
  const Tuner::Choice choice = tuner.fastest(tensors, context, [&](const cuda::Request& request) {
    std::vector<Entrant> entrants = own_entrants(request, tensors, context.workspace_byte_limit);
    if (!has_aligned_images(request.problem, tensors)) return entrants;
    for (Entrant& own : cudnn::entrants(request.plan, request.problem, context)) entrants.push_back(std::move(own));
    return entrants;
  });
  try {
    const bool has_run = run_choice(choice, tuner.request().plan, tensors, context);
    if (has_run && !choice.is_cudnn) cudnn::report_own_kernels("timing chose them");
    return has_run;
  } catch (const Error& error) {
    // Whatever runs instead overwrites what it wrote, and the next call tries it again.
    if (error.status != BS_OUT_OF_MEMORY && error.status != BS_UNAVAILABLE) throw;
    return false;
  }
}

}  // namespace

size_t scratch_bytes(const bs_plan& plan, const Problem& problem, const bs_cuda_context& context) {
  const cuda::DeviceScope scope(context.device);
  const auto tuner = tuner_for(plan, problem, context);
  if (problem.batch == 0) return 0;
  if (const int64_t chosen = tuner->scratch_bytes(); chosen >= 0) return chosen;
  const size_t routed = cudnn::scratch_bytes(plan, problem, context);
  return routed > 0 ? routed : ranked_candidates(tuner->request()).front()->scratch_bytes;
}

void run(const bs_plan& plan, const Problem& problem, const Tensors& tensors, const bs_cuda_context& context) {
  const cuda::DeviceScope scope(context.device);
  cudnn::forget_warning();
  const auto tuner = tuner_for(plan, problem, context);
  if (problem.batch == 0) {
    cudnn::report_own_kernels("the batch is empty");
    const int64_t bytes = plan.weight_count() * element_bytes(problem.dtype);
    if (problem.pass == BS_UPDAT) cuda::fill_on(context.stream, tensors.result, 0, bytes);
    return;
  }
  if (is_tuning_allowed() && !context.deterministic && try_fastest(*tuner, tensors, context)) return;
  const auto run_if_passed = [&](const Entrant& entrant) {
    return run_choice(tuner->if_passed(entrant, tensors, context), plan, tensors, context);
  };
  if (cudnn::try_routes(plan, problem, tensors, context, run_if_passed)) return;
  run_choice(tuner->cheapest(tensors, context), plan, tensors, context);
}

bs_cuda_choice explain(const bs_plan& plan, const Problem& problem, const bs_cuda_device& device, bool allow_tf32) {
  check_description(problem, device);
  const auto best = ranked_candidates({plan, problem, device, allow_tf32}).front();
  thread_local std::string line;
  line = best->explain();
  return {best->kernel, line.c_str(), best->flops, best->bytes};
}

void check_description(const Problem& problem, const bs_cuda_device& device) {
  require_range("batch", problem.batch, 1, INT64_MAX);
  require_range("multiprocessors", device.multiprocessors, 1, 4096);
  require_range("shared_bytes", device.shared_bytes, 64 << 10, 16 << 20);
}

}  // namespace blocksparse::gpu
