#include "gpu/cuda/persistent/choose.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace blocksparse::cuda {
namespace persistent {
namespace {

constexpr const char* kName = "persistent";
constexpr size_t kCandidatesOnShelf = 2;
constexpr double kDearestCandidate = 2.5;  // times the cheapest
// Past these, ranking the candidates would take seconds. A slice is 8x8 weights at one tap.
constexpr int64_t kMostSlices = 1 << 20, kMostResults = 1 << 15;

Offer offer(const Request& request, const Kernel&) {
  const Problem& problem = request.problem;
  const ChannelGrid& grid = request.plan.channel_grid(problem.pass);
  const ImageGrid& image = request.plan.image_grid(problem.pass);
  if (request.device.architecture < 80) return {{}, "it needs sm_80"};
  if (element_bytes(problem.dtype) != 2) return {{}, "it takes float16 and bfloat16 alone"};
  if (problem.layout != BS_CHANNELS_LAST) return {{}, "it takes channels last alone"};
  if (grid.source_channels % 8 || grid.result_channels % 8) return {{}, "its channels come in multiples of 8"};

  const std::optional<Stencil> stencil = Stencil::of(image, problem.batch, kWarpColumns);
  if (!stencil || grid.result_channels > kMostResults) return {{}, "its channels, taps, strides or sizes are too many"};
  if (BsrMatrix::of(*request.plan.channels, grid.forward, ChannelOrder::kNatural)->block_count() >
      kMostSlices / image.taps()) {
    return {{}, "its blocks of 8x8 hold more than 2^26 weights"};
  }
  const auto find = problem.pass == BS_UPDAT ? correlate_candidates : convolve_candidates;
  return {find(request, std::make_shared<const Stencil>(*stencil)), "its halo does not fit shared memory"};
}

}  // namespace

PersistentCandidate::PersistentCandidate(const Request& asked, std::shared_ptr<const Stencil> image,
                                         std::shared_ptr<const StepList> step_list, const Tile& image_tile,
                                         int32_t channels_in_box)
    : request(asked),
      stencil(std::move(image)),
      steps(std::move(step_list)),
      tile(image_tile),
      box_channels(channels_in_box) {
  kernel = kName;
  needs_alignment = true;
  flops = 2.0 * tile.count * tile.column_groups * tile.rows * steps->fragment_count * 16 * 8 * 16;
}

// A round of a warp is 32 pixels of the boxes that go together: their table, and a shuffle for each copy of the first.
PersistentCandidate::Copying PersistentCandidate::copying(double sectors, double pixels, double copied_pixels,
                                                          int together) const {
  const double boxes = std::ceil(sectors / sectors_in_box()), turns = std::ceil(boxes / together);
  const double rounds = std::ceil(pixels / kWarpSize), copies = rounds * box_channels / 8;  // of one box
  return {sectors * copied_pixels / 4 + turns * (copies + 2 * rounds) + 4 * boxes,
          (turns * (40 * rounds + 8 * copies) + 6 * boxes * copies) / kLoadingWarps + 120 * turns};
}

bool PersistentCandidate::make_ring(int64_t bytes_in_stage, int64_t needed, int64_t wanted) {
  const int64_t room = request.device.shared_bytes - kBytesBeforeStages;
  stages = std::min({room / bytes_in_stage, std::max(needed, wanted), int64_t{kMostStages}});
  if (stages < needed || tile.count > 1 << 30) return false;
  stage_bytes = bytes_in_stage;
  grid.shared_bytes = kBytesBeforeStages + stages * stage_bytes;
  return true;
}

double PersistentCandidate::share_blocks(const std::vector<double>& cycles_of_tile) {
  BlockShares shares(cycles_of_tile, tile.count, request.device.multiprocessors);
  blocks_of_panels = std::move(shares.blocks);
  grid.blocks = shares.total;
  return shares.cycles;
}

std::string PersistentCandidate::explain_with(const std::string& details) const {
  return join(pass_name(request.problem.pass), " on ", kernel, ": ", grid.blocks, " blocks of ", grid.warps,
              " warps over ", tile.explain(), " by ", blocks_of_panels.size(), " panels; ", details, "; boxes of ",
              box_channels, " channels in ", stages, " stages of ", stage_bytes, " bytes; ", scratch_bytes,
              " bytes of scratch");
}

bool Shortlist::admits(double cycles, int64_t shelf) {
  const Candidates& kept = shelves_[shelf];
  return cycles < kDearestCandidate * least_ && (kept.size() < kCandidatesOnShelf || cycles < kept.back()->cycles);
}

void Shortlist::add(std::shared_ptr<const Candidate> candidate, int64_t shelf) {
  least_ = std::min(least_, candidate->cycles);
  Candidates& kept = shelves_[shelf];
  const auto dearer =
      std::find_if(kept.begin(), kept.end(), [&](auto& own) { return own->cycles > candidate->cycles; });
  kept.insert(dearer, std::move(candidate));
  if (kept.size() > kCandidatesOnShelf) kept.pop_back();
}

Candidates Shortlist::all() const {
  Candidates all;
  for (const auto& [shelf, kept] : shelves_) all.insert(all.end(), kept.begin(), kept.end());
  return all;
}

}  // namespace persistent

std::vector<Kernel> persistent_kernels() { return {{persistent::kName, persistent::offer, 0}}; }

}  // namespace blocksparse::cuda
