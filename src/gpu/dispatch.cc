#include "gpu/dispatch.h"

#include <strings.h>

#include <atomic>

#include "gpu/cuda/common/memory.h"
#include "gpu/cuda/fma/choose.h"
#include "gpu/cuda/mma/choose.h"
#include "gpu/cudnn/routes.h"

namespace blocksparse::gpu {
namespace {

using cuda::Kernel;

constexpr cuda::Family kFamilies[] = {
    cuda::fma_kernels,
    cuda::mma_kernels,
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

const Kernel& find_kernel(const char* setting, const char* name) {
  for (const Kernel& kernel : kernels()) {
    if (strcasecmp(kernel.name, name) == 0) return kernel;
  }
  fail(BS_INVALID_ARGUMENT, setting, " is \"", name, "\", but the kernels are: ", kernel_names());
}

std::atomic<const Kernel*> forced{nullptr};

struct Scheduled {
  Scheduled(const bs_plan& plan, const Problem& problem, const bs_cuda_context& context, const Kernel* only) {
    const cuda::Request request{plan, problem, cuda::device_facts().description, context.allow_tf32 != 0};
    schedule = candidates(request, only).front()->schedule(context);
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
  const auto best = candidates({plan, problem, device, allow_tf32}, forced_kernel()).front();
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

const Kernel* forced_kernel() {
  if (const Kernel* kernel = forced.load()) return kernel;
  static const char* const setting = std::getenv("BLOCKSPARSE_CUDA_KERNEL");
  static const Kernel* const preferred =
      setting && *setting ? &find_kernel("BLOCKSPARSE_CUDA_KERNEL", setting) : nullptr;
  return preferred;
}

void force_kernel(const char* name) { forced = name ? &find_kernel("the kernel", name) : nullptr; }

void check_description(const Problem& problem, const bs_cuda_device& device) {
  require_range("batch", problem.batch, 1, INT64_MAX);
  require_range("multiprocessors", device.multiprocessors, 1, 4096);
  require_range("shared_bytes", device.shared_bytes, 64 << 10, 16 << 20);
}

cuda::Candidates candidates(const cuda::Request& request, const Kernel* only) {
  cuda::Candidates all;
  for (const Kernel& kernel : kernels()) {
    if (only && only != &kernel) continue;
    const cuda::Offer offer = kernel.offer(request, kernel);
    if (only && offer.candidates.empty()) {
      fail(BS_UNAVAILABLE, "the forced kernel ", kernel.name, " cannot run this call: ", offer.obstacle);
    }
    all.insert(all.end(), offer.candidates.begin(), offer.candidates.end());
  }
  std::stable_sort(all.begin(), all.end(), [](const auto& a, const auto& b) { return a->cycles < b->cycles; });
  return all;
}

std::shared_ptr<const cuda::Schedule> schedule(const bs_plan& plan, const Problem& problem,
                                               const bs_cuda_context& context) {
  const Kernel* only = forced_kernel();
  const Cache::Key key{problem.pass,
                       problem.dtype,
                       problem.layout,
                       problem.batch,
                       cuda::current_device(),
                       reinterpret_cast<intptr_t>(context.tables.pool),
                       context.allow_tf32 != 0,
                       reinterpret_cast<intptr_t>(only)};
  return plan.cache.get<Scheduled>(key, plan, problem, context, only)->schedule;
}

}  // namespace blocksparse::gpu
