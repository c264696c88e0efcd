#include "gpu/cuda/tma/choose.h"

#include <algorithm>

namespace blocksparse::cuda {
namespace tma {
namespace {

constexpr const char* kName = "tma";
constexpr size_t kCandidatesOfAKind = 4;
// Of 8x8 weights at one tap. Past this, ranking the candidates would take seconds.
constexpr int64_t kMostSlices = 1 << 20;

struct DevicePairs : Upload {
  DevicePairs(const bs_cuda_context& context, const BsrMatrix& matrix) : Upload(context, matrix.pairs()) {}
};

Offer offer(const Request& request, const Kernel&) {
  const Problem& problem = request.problem;
  const ChannelGrid& grid = request.plan.channel_grid(problem.pass);
  const ImageGrid& image = request.plan.image_grid(problem.pass);
  if (request.device.architecture < 90) return {{}, "it needs sm_90"};
  if (element_bytes(problem.dtype) != 2) return {{}, "it takes float16 and bfloat16 alone"};
  if (problem.layout != BS_CHANNELS_LAST) return {{}, "it takes channels last alone"};
  if (grid.source_channels % 8 || grid.result_channels % 8) return {{}, "its channels come in multiples of 8"};

  const std::optional<Stencil> stencil = Stencil::of(image, problem.batch);
  const double sample_bytes = 2.0 * std::max(double(grid.source_channels) * image.source_positions(),
                                             double(grid.result_channels) * image.result_positions());
  if (!stencil || sample_bytes >= 0x1p40) return {{}, "the copy engine cannot express its strides or sizes"};
  if (BsrMatrix::of(*request.plan.channels, grid.forward, ChannelOrder::kNatural)->block_count() >
      kMostSlices / image.taps()) {
    return {{}, "its blocks of 8x8 hold more than 2^26 weights"};
  }
  const auto find = problem.pass == BS_UPDAT ? correlate_candidates : convolve_candidates;
  return {find(request, std::make_shared<const Stencil>(*stencil)), "its halo does not fit shared memory"};
}

}  // namespace

TmaCandidate::TmaCandidate(const Request& asked, std::shared_ptr<const Stencil> image,
                           std::shared_ptr<const StepList> step_list, const Tile& image_tile, int32_t channels_in_box)
    : request(asked),
      stencil(std::move(image)),
      steps(std::move(step_list)),
      tile(image_tile),
      box_channels(channels_in_box) {
  kernel = kName;
  needs_alignment = true;
  flops = 2.0 * tile.count * tile.column_groups * tile.rows * steps->fragment_count * 16 * 8 * 16;
}

bool TmaCandidate::make_ring(int64_t bytes_in_stage, int64_t needed, int64_t wanted) {
  const int64_t room = request.device.shared_bytes - bytes_before_stages(grid.warps);
  stages = std::min({room / bytes_in_stage, std::max(needed, wanted), int64_t{kMostStages}});
  if (stages < needed || tile.count > (1 << 30) / panels) return false;
  stage_bytes = bytes_in_stage;
  grid.shared_bytes = bytes_before_stages(grid.warps) + stages * stage_bytes;
  return true;
}

double TmaCandidate::memory_cycles() const {
  const ChannelGrid& channels = request.plan.channel_grid(request.problem.pass);
  const ImageGrid& image = request.plan.image_grid(request.problem.pass);
  const double elements = double(channels.source_channels) * image.source_positions() +
                          double(channels.result_channels) * image.result_positions();
  return 2 * elements * request.problem.batch * kMemoryByteCycles / request.device.multiprocessors;
}

std::string TmaCandidate::explain_with(const std::string& details) const {
  return join(pass_name(request.problem.pass), " on ", kernel, ": ", grid.blocks, " blocks of ", grid.warps,
              " warps over ", tile.explain(), " by ", panels, " panels; ", details, "; boxes of ", box_channels,
              " channels in ", stages, " stages of ", stage_bytes, " bytes; ", scratch_bytes, " bytes of scratch");
}

DeviceFragments::DeviceFragments(const TmaCandidate& candidate, const bs_cuda_context& context,
                                 const std::vector<Fragment>& list)
    : fragments_(context, list) {
  const bs_plan& plan = candidate.request.plan;
  const Cache::Key key = place_of_tables(context, candidate.request.problem.pass == BS_BPROP);
  pairs_ = plan.channels->cache.get<DevicePairs>(key, context, *candidate.steps->matrix);
  table_ = {fragments_.rows<Fragment>(), pairs_->rows<int32_t>(), int32_t(list.size()), int32_t(plan.image.mpq.taps())};
}

bool Shortlist::admits(double cycles, int64_t kind) {
  const Candidates& kept = by_kind_[kind];
  return kept.size() < kCandidatesOfAKind || cycles < kept.back()->cycles;
}

void Shortlist::add(std::shared_ptr<const Candidate> candidate, int64_t kind) {
  Candidates& kept = by_kind_[kind];
  const auto dearer =
      std::find_if(kept.begin(), kept.end(), [&](auto& own) { return own->cycles > candidate->cycles; });
  kept.insert(dearer, std::move(candidate));
  if (kept.size() > kCandidatesOfAKind) kept.pop_back();
}

Candidates Shortlist::all() const {
  Candidates all;
  for (const auto& [kind, kept] : by_kind_) all.insert(all.end(), kept.begin(), kept.end());
  return all;
}

}  // namespace tma

// Opt-in, since only the shim's model of the copy engine has run them, and a wrong barrier would hang a device.
std::vector<Kernel> tma_kernels() { return {{tma::kName, tma::offer, 0, true}}; }

}  // namespace blocksparse::cuda
