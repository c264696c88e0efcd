#include "gpu/own_kernels.h"

#include <strings.h>

#include <atomic>
#include <charconv>
#include <cstring>

#include "gpu/cuda/common/memory.h"
#include "gpu/cuda/depthwise/choose.h"
#include "gpu/cuda/fma/choose.h"
#include "gpu/cuda/mma/choose.h"
#include "gpu/cuda/persistent/choose.h"

namespace blocksparse::gpu {
namespace {

using cuda::Kernel;

constexpr size_t kMostEntrants = 40;
constexpr double kDearestEntrant = 2.5;  // times the cheapest estimate

constexpr cuda::Family kFamilies[] = {
    cuda::fma_kernels,  // the plain kernel comes first
    cuda::mma_kernels,
    cuda::persistent_kernels,
    cuda::depthwise_kernels,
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

// A kernel's name, or as in "persistent:3" one of its candidates, counting from the cheapest.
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
      if (only >= 0 && &kernels()[only] != &kernel) continue;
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

class OwnContender final : public Contender {
 public:
  explicit OwnContender(std::unique_ptr<const cuda::Schedule> schedule) : schedule_(std::move(schedule)) {}

  size_t scratch_bytes() const override { return schedule_->scratch_bytes(); }
  void run(const Tensors& tensors, const bs_cuda_context& context) const override {
    schedule_->run(tensors, context.stream);
  }

 private:
  const std::unique_ptr<const cuda::Schedule> schedule_;
};

}  // namespace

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

int64_t forced_kernel_key() { return forced().key(); }

cuda::Candidates ranked_candidates(const cuda::Request& request) {
  const Forced only = forced();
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

cuda::Candidates usable_candidates(const cuda::Request& request, const Tensors& tensors) {
  cuda::Candidates ranked = ranked_candidates(request);
  if (has_aligned_images(request.problem, tensors)) return ranked;
  ranked.erase(std::remove_if(ranked.begin(), ranked.end(), [](auto& own) { return own->needs_alignment; }),
               ranked.end());
  if (ranked.empty()) {
    fail(BS_UNAVAILABLE, "the forced kernel cannot run this call: its tensors must be aligned to 16 bytes");
  }
  return ranked;
}

std::shared_ptr<const cuda::Candidate> plain_candidate(const cuda::Request& request) {
  return kernels()[0].offer(request, kernels()[0]).candidates[0];
}

Entrant entrant_of(std::shared_ptr<const cuda::Candidate> candidate) {
  const auto make = [candidate](const bs_cuda_context& context) {
    return std::make_shared<OwnContender>(candidate->schedule(context));
  };
  return {candidate->explain(), candidate->flops, false, false, make, candidate->kernel == kernels()[0].name};
}

// The cheapest of each kind comes first, so that a model that misjudges a whole kind cannot crowd it out.
std::vector<Entrant> own_entrants(const cuda::Request& request, const Tensors& tensors, int64_t byte_limit) {
  const cuda::Candidates ranked = usable_candidates(request, tensors);
  cuda::Candidates first, others;
  for (const auto& candidate : ranked) {
    if (candidate->cycles > kDearestEntrant * ranked[0]->cycles) break;
    if (candidate->scratch_bytes > std::max(byte_limit, ranked[0]->scratch_bytes)) continue;
    const auto is_kin = [&](const auto& other) {
      return other->kernel == candidate->kernel && other->kind == candidate->kind;
    };
    (std::none_of(first.begin(), first.end(), is_kin) ? first : others).push_back(candidate);
  }
  first.insert(first.end(), others.begin(), others.end());
  first.resize(std::min(first.size(), kMostEntrants));
  std::vector<Entrant> entrants;
  for (const auto& candidate : first) entrants.push_back(entrant_of(candidate));
  entrants[0].is_leading = true;
  return entrants;
}

}  // namespace blocksparse::gpu
