#include "gpu/dispatch.h"

#include <strings.h>

#include <atomic>
#include <charconv>
#include <cstring>

#include "gpu/cuda/common/memory.h"
#include "gpu/cuda/fma/choose.h"
#include "gpu/cuda/mma/choose.h"
#include "gpu/cuda/tma/choose.h"
#include "gpu/cudnn/routes.h"
#include "gpu/tuner.h"

namespace blocksparse::gpu {
namespace {

using cuda::Kernel;

constexpr cuda::Family kFamilies[] = {
    cuda::fma_kernels,
    cuda::mma_kernels,
    cuda::tma_kernels,
};

// Never destroyed, like the names below: other threads may outlive static destructors.
const std::vector<Kernel>& kernels() {
  static const auto& all = *new std::vector<Kernel>([] {
    std::vector<Kernel> listed;
    for (const cuda::Family family : kFamilies) {
      for (const Kernel& kernel : family()) listed.push_back(kernel);
    }
    return listed;
  }());
  return all;
}

struct Forced {
  int32_t kernel = -1;  // in kernels(), or none
  int32_t rank = -1;    // among its candidates, or none

  int64_t key() const { return __builtin_bit_cast(int64_t, *this); }
  static Forced of(int64_t key) { return __builtin_bit_cast(Forced, key); }
};

// A kernel's name, or as in "tma:3" one of its candidates, counting from the cheapest.
Forced find_kernel(const char* setting, const char* name) {
  const char *end = name + std::strlen(name), *colon = std::find(name, end, ':');
  int32_t rank = -1;
  const bool is_sound = colon == end || (std::from_chars(colon + 1, end, rank).ptr == end && rank >= 0);
  for (const Kernel& kernel : kernels()) {
    if (is_sound && strcasecmp(kernel.name, std::string(name, colon).c_str()) == 0) {
      return {int32_t(&kernel - kernels().data()), rank};
    }
  }
  fail(BS_INVALID_ARGUMENT, setting, " is \"", name, "\", but the kernels are: ", kernel_names());
}

std::atomic<int64_t> forced_by_call{-1};  // the key of none

Forced forced() {
  if (const Forced by_call = Forced::of(forced_by_call); by_call.kernel >= 0) return by_call;
  static const char* const setting = std::getenv("BLOCKSPARSE_CUDA_KERNEL");
  static const Forced preferred = setting && *setting ? find_kernel("BLOCKSPARSE_CUDA_KERNEL", setting) : Forced{};
  return preferred;
}

// The cheapest first.
struct Ranking {
  Ranking(const cuda::Request& request, int32_t only) {
    for (const Kernel& kernel : kernels()) {
      if (only >= 0 ? &kernels()[only] != &kernel : kernel.is_opt_in) continue;
      const cuda::Offer offer = kernel.offer(request, kernel);
      if (only >= 0 && offer.candidates.empty()) {
        fail(BS_UNAVAILABLE, "the forced kernel ", kernel.name, " cannot run this call: ", offer.obstacle);
      }
      all.insert(all.end(), offer.candidates.begin(), offer.candidates.end());
    }
    std::stable_sort(all.begin(), all.end(), [](const auto& a, const auto& b) { return a->cycles < b->cycles; });
  }

  cuda::Candidates all;
};

// Never empty.
cuda::Candidates candidates(const cuda::Request& request, Forced only) {
  const auto& [plan, problem, device, allow_tf32] = request;
  const Cache::Key key{problem.pass,        problem.dtype,          problem.layout,      problem.batch, allow_tf32,
                       device.architecture, device.multiprocessors, device.shared_bytes, only.kernel};
  const auto ranking = plan.cache.get<Ranking>(key, request, only.kernel);
  if (only.rank < 0) return ranking->all;
  if (size_t(only.rank) >= ranking->all.size()) {
    fail(BS_UNAVAILABLE, "the forced kernel ", kernels()[only.kernel].name, " has ", ranking->all.size(),
         " candidates for this call, so none is number ", only.rank);
  }
  return {ranking->all[only.rank]};
}

struct Scheduled {
  Scheduled(const bs_plan& plan, const Problem& problem, const bs_cuda_context& context, Forced only, bool may_time) {
    const cuda::Request request{plan, problem, cuda::device_facts().description, context.allow_tf32 != 0};
    schedule = std::make_shared<TunedSchedule>(request, candidates(request, only), context, may_time);
  }

  std::shared_ptr<const cuda::Schedule> schedule;
};

void run_own_kernels(const bs_plan& plan, const Problem& problem, Tensors tensors, const bs_cuda_context& context) {
  const auto chosen = schedule(plan, problem, context);
  const size_t needed = chosen->scratch_bytes();
  cuda::DeviceMemory scratch;
  // A routed call's scratch was sized for cuDNN.
  if (needed > 0 && (!tensors.scratch || (plan.routes && tensors.scratch_bytes < needed))) {
    scratch = cuda::try_scratch(context, needed);
    if (!scratch) fail(BS_OUT_OF_MEMORY, "the GPU has no room for ", needed, " bytes of scratch");
    tensors.scratch = scratch.get();
    tensors.scratch_bytes = needed;
  }
  require(tensors.scratch_bytes >= needed, "the call needs ", needed, " bytes of scratch, got ", tensors.scratch_bytes);
  if (cuda::is_capturing(context.stream)) plan.cache.pin(chosen);  // each replay of the graph reads its tables
  chosen->run(tensors, context.stream);
}

}  // namespace

size_t scratch_bytes(const bs_plan& plan, const Problem& problem, const bs_cuda_context& context) {
  const cuda::DeviceScope scope(context.device);
  const size_t routed = cudnn::scratch_bytes(plan, problem, context);
  return routed > 0 || problem.batch == 0 ? routed : schedule(plan, problem, context)->scratch_bytes();
}

void run(const bs_plan& plan, const Problem& problem, const Tensors& tensors, const bs_cuda_context& context) {
  const cuda::DeviceScope scope(context.device);
  if (cudnn::try_routes(plan, problem, tensors, context)) return;
  if (problem.batch > 0) return run_own_kernels(plan, problem, tensors, context);
  if (problem.pass == BS_UPDAT) {
    cuda::zero_on(context.stream, tensors.result, plan.weight_count() * element_bytes(problem.dtype));
  }
}

bs_cuda_choice explain(const bs_plan& plan, const Problem& problem, const bs_cuda_device& device, bool allow_tf32) {
  check_description(problem, device);
  const auto best = candidates({plan, problem, device, allow_tf32}, forced()).front();
  thread_local std::string line;
  line = best->explain();
  return {best->kernel, line.c_str(), best->flops, best->bytes};
}

const std::string& kernel_names() {
  static const std::string& names = *new std::string([] {
    std::string text;
    for (const Kernel& kernel : kernels()) text += (text.empty() ? "" : " ") + std::string(kernel.name);
    return text;
  }());
  return names;
}

bool is_kernel_forced() { return forced().kernel >= 0; }

void force_kernel(const char* name) { forced_by_call = (name ? find_kernel("the kernel", name) : Forced{}).key(); }

void check_description(const Problem& problem, const bs_cuda_device& device) {
  require_range("batch", problem.batch, 1, INT64_MAX);
  require_range("multiprocessors", device.multiprocessors, 1, 4096);
  require_range("shared_bytes", device.shared_bytes, 64 << 10, 16 << 20);
}

size_t untimed_scratch_bytes(const cuda::Request& request) {
  return TunedSchedule::scratch_bytes_of(candidates(request, {}), false);
}

std::shared_ptr<const cuda::Schedule> schedule(const bs_plan& plan, const Problem& problem,
                                               const bs_cuda_context& context) {
  const Forced only = forced();
  const bool may_time = !context.deterministic && is_tuning_allowed();
  const Cache::Key key{problem.pass,
                       problem.dtype,
                       problem.layout,
                       problem.batch,
                       cuda::current_device(),
                       reinterpret_cast<intptr_t>(context.tables.pool),
                       context.allow_tf32 != 0,
                       only.key(),
                       may_time};
  return plan.cache.get<Scheduled>(key, plan, problem, context, only, may_time)->schedule;
}

}  // namespace blocksparse::gpu
