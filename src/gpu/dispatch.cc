#include "gpu/dispatch.h"

#include "gpu/cuda/common/memory.h"
#include "gpu/cudnn/equivalents.h"
#include "gpu/cudnn/routes.h"
#include "gpu/own_kernels.h"
#include "gpu/tuner.h"

namespace blocksparse::gpu {
namespace {

thread_local std::string last_line;

// Null where nothing may be timed.
std::shared_ptr<const Tuner> tuner_for(const bs_plan& plan, const Problem& problem, const bs_cuda_context& context) {
  const int32_t preference = cudnn::preference_of(context);
  if (!is_tuning_allowed() || context.deterministic || problem.batch == 0) return nullptr;
  const Cache::Key key = cuda::place_of_tables(context, problem.pass, problem.dtype, problem.layout, problem.batch,
                                               context.allow_tf32 != 0, problem.needs_plain_sums, preference,
                                               context.workspace_byte_limit, forced_kernel_key());
  return plan.cache.get<Tuner>(key, plan, problem, context);
}

// The caller's scratch may have been sized for another way to run the call.
cuda::DeviceMemory provide_scratch(Tensors& tensors, size_t bytes, const bs_cuda_context& context) {
  if (bytes == 0 || (tensors.scratch && tensors.scratch_bytes >= bytes)) return nullptr;
  const cuda::DeviceMemory scratch = cuda::try_scratch(context, bytes);
  if (!scratch) fail(BS_OUT_OF_MEMORY, "the GPU has no room for ", bytes, " bytes of scratch");
  tensors.scratch = scratch.get(), tensors.scratch_bytes = bytes;
  return scratch;
}

bool try_fastest(const bs_plan& plan, const Problem& problem, Tensors tensors, const bs_cuda_context& context) {
  const auto tuner = tuner_for(plan, problem, context);
  if (!tuner || !has_aligned_images(problem, tensors)) return false;
  const Tuner::Choice choice = tuner->choose(tensors, context, [&](const cuda::Request& request) {
    std::vector<Entrant> entrants = own_entrants(request, context.workspace_byte_limit);
    for (Entrant& entrant : cudnn::entrants(plan, problem, context)) entrants.push_back(std::move(entrant));
    return entrants;
  });
  if (!choice.contender) return false;
  if (cuda::is_capturing(context.stream)) plan.cache.pin(tuner);  // each replay of the graph reads its tables
  try {
    const cuda::DeviceMemory scratch = provide_scratch(tensors, choice.contender->scratch_bytes(), context);
    choice.contender->run(tensors, context);
  } catch (const Error& error) {
    // Whatever runs instead overwrites what it wrote, and the next call tries it again.
    if (error.status != BS_OUT_OF_MEMORY && error.status != BS_UNAVAILABLE) throw;
    return false;
  }
  last_line = choice.line;
  return true;
}

void run_untimed(const bs_plan& plan, const Problem& problem, Tensors tensors, const bs_cuda_context& context) {
  const auto schedule = UntimedSchedule::of(plan, problem, context);
  const cuda::DeviceMemory scratch = provide_scratch(tensors, schedule->scratch_bytes(), context);
  if (cuda::is_capturing(context.stream)) plan.cache.pin(schedule);
  last_line = schedule->run(tensors, context.stream);
}

}  // namespace

size_t scratch_bytes(const bs_plan& plan, const Problem& problem, const bs_cuda_context& context) {
  const cuda::DeviceScope scope(context.device);
  const auto tuner = tuner_for(plan, problem, context);
  if (const int64_t tuned = tuner ? tuner->scratch_bytes() : -1; tuned >= 0) return tuned;
  const size_t routed = cudnn::scratch_bytes(plan, problem, context);
  return routed > 0 || problem.batch == 0 ? routed : UntimedSchedule::of(plan, problem, context)->scratch_bytes();
}

void run(const bs_plan& plan, const Problem& problem, const Tensors& tensors, const bs_cuda_context& context) {
  const cuda::DeviceScope scope(context.device);
  cudnn::forget_warning();
  if (try_fastest(plan, problem, tensors, context)) return;
  if (cudnn::try_routes(plan, problem, tensors, context)) {
    last_line = cudnn::line_of_routes(problem);
  } else if (problem.batch > 0) {
    run_untimed(plan, problem, tensors, context);
  } else if (problem.pass == BS_UPDAT) {
    cuda::zero_on(context.stream, tensors.result, plan.weight_count() * element_bytes(problem.dtype));
  }
}

const std::string& last_choice() { return last_line; }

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
