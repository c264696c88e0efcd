// A task takes a run of strips through a share of the chunks. As on planes, the filter gradient has sums for each
// share, which the task that finishes last adds in a fixed order.
#include "cpu/in_place.h"

#include "cpu/choose.h"
#include "cpu/parallel.h"
#include "cpu/positions.h"

namespace blocksparse::cpu {
namespace {

// Strips whose weights fit the first-level cache together take each few positions in turn, which streams the images.
constexpr int64_t kStreamedWeightBytes = 20 << 10;
// Past this, a task uses under half of what it would fetch ahead.
constexpr double kMostBytesPerProduct = 8;

class InPlacePass final : public Pass {
 public:
  InPlacePass(const bs_plan& plan, const Problem& call, const Isa& isa, std::shared_ptr<const StripTiling> strips,
              double cycles, int32_t threads)
      : call_(call),
        isa_(isa),
        kernels_(isa.kernels[call.dtype]),
        grid_(plan.channel_grid(call.pass)),
        tiling_(std::move(strips)),
        strips_(table_of(tiling_->strips)),
        positions_(plan.image_grid(call.pass), call.batch),
        taps_(positions_.taps()),
        weight_count_(tiling_->weight_count * taps_.live.size),
        source_bytes_(grid_.source_channels * element_bytes(call.dtype)),
        result_bytes_(grid_.result_channels * element_bytes(call.dtype)),
        all_source_bytes_(double(call.batch) * plan.image_grid(call.pass).source_positions() * source_bytes_),
        all_result_bytes_(double(call.batch) * plan.image_grid(call.pass).result_positions() * result_bytes_),
        cut_(cut_strips(*tiling_, weight_count_, positions_.chunk_count(), call, cycles, threads)) {
    for (int32_t pair : tiling_->pairs) first_taps_.push_back(pair * taps_.filter_count);
    tap_places_.assign(taps_.filter_count, -1);
    for (int32_t place = 0; place < taps_.live.size; ++place) tap_places_[taps_.live[place]] = place;
    workspace_ = {
        (taps_.live.size + kSpareTaps) * kChunkPositions * int64_t{sizeof(char*)},
        kChunkPositions * sizeof(char*),
        result_bytes_,
        kChunkPositions * kTileChannels * sizeof(float),
    };
    zeros_at_ = round_up(strips_.size * sizeof(int32_t), kCacheLine);
    workspaces_at_ = zeros_at_ + round_up(source_bytes_, kCacheLine);
    weights_at_ = workspaces_at_ + cut_.workers * workspace_.bytes();
  }

  size_t scratch_bytes() const override {
    return kCacheLine + weights_at_ + (call_.pass == BS_UPDAT ? cut_.shares : 1) * weight_count_ * sizeof(float);
  }

  std::string explain() const override {
    return join(pass_name(call_.pass), " on ", isa_.name, " in place: ", strips_.size,
                tiling_->is_diagonal ? " diagonal" : " wide", " strips",
                tiling_->has_dot_products ? " of dot products" : "", " in ", cut_.groups, " groups; ",
                positions_.chunk_count(), " chunks of ", kChunkPositions, " positions; ", cut_.groups * cut_.shares,
                " tasks on ", cut_.workers, " threads; ", scratch_bytes(), " bytes of scratch");
  }

  void run(const Tensors& tensors, const bs_threads* threads) const override {
    std::atomic<int32_t>* counters = make_counters(tensors.scratch, strips_.size);
    std::memset(reinterpret_cast<char*>(counters) + zeros_at_, 0, source_bytes_);
    run_tasks(threads, cut_.workers, cut_.groups * cut_.shares, [&](int worker, int64_t task) {
      run_task(tensors, tensors.epilogue.activation == BS_RELU, counters, worker, task);
    });
  }

 private:
  // The last strip may overlap the one before, so they stay together.
  int64_t first_strip(int64_t group) const {
    return group == cut_.groups ? strips_.size : part_start(strips_.size - tiling_->is_diagonal, cut_.groups, group);
  }

  void run_task(const Tensors& tensors, bool relu, std::atomic<int32_t>* counters, int worker, int64_t task) const {
    char* scratch = reinterpret_cast<char*>(counters);
    const auto member = [&](int index) {
      return scratch + workspaces_at_ + worker * workspace_.bytes() + workspace_.start(index);
    };
    const bool is_updat = call_.pass == BS_UPDAT;
    const Positions::Rows source{static_cast<char*>(const_cast<void*>(tensors.source)), source_bytes_,
                                 scratch + zeros_at_};
    const Positions::Rows result{static_cast<char*>(is_updat ? const_cast<void*>(tensors.operand) : tensors.result),
                                 result_bytes_, member(2)};
    auto* sources = reinterpret_cast<const char**>(member(0));
    std::fill_n(sources + taps_.live.size * kChunkPositions, kSpareTaps * kChunkPositions, source.spare);
    float *buffer = reinterpret_cast<float*>(member(3)), *weights = reinterpret_cast<float*>(scratch + weights_at_);

    const int64_t share = task % cut_.shares, first = first_strip(task / cut_.shares),
                  end = first_strip(task / cut_.shares + 1);
    // Threads that begin the same group start at different strips, and so share the packing.
    for (int64_t turn = 0; turn < end - first && !is_updat; ++turn) {
      const int64_t strip = first + (turn + worker * (end - first) / cut_.workers) % (end - first);
      do_once(counters[strip], [&] { pack_weights(strip, tensors.operand, weights); });
    }

    const StripKernels& kernels = tiling_->is_diagonal ? kernels_.in_place.diagonal : kernels_.in_place.wide;
    const auto product = is_updat                    ? kernels.correlate
                         : tiling_->has_dot_products ? kernels_.in_place.multiply_pairs
                                                     : kernels.multiply;
    const int64_t strip_bytes = tiling_->weights_of(strips_[first]) * taps_.live.size * sizeof(float);
    const int64_t together = std::max<int64_t>(kStreamedWeightBytes / std::max<int64_t>(strip_bytes, 1), 1);
    const int64_t lead = together >= strips_.size ? 12 * grid_.result_channels : together * kernels_.lanes;
    int64_t feeds = 0;
    for (const Strip& strip : strips_.slice(first, end - first)) feeds += strip.feeds;
    const int64_t first_chunk = part_start(positions_.chunk_count(), cut_.shares, share);
    for (int64_t index = first_chunk; index < part_start(positions_.chunk_count(), cut_.shares, share + 1); ++index) {
      const auto [chunk, first_tap] =
          positions_.map(index, source, result, sources, reinterpret_cast<char**>(member(1)));
      Lookahead lookahead = look_past(index, chunk.taps * feeds, tensors);
      for (int64_t strip = first; strip < end; strip += together) {
        product({chunk, strips_.slice(strip, std::min(together, end - strip)),
                 weights + (is_updat ? share * weight_count_ : 0), static_cast<int32_t>(taps_.live.size), first_tap,
                 tensors.epilogue.bias, relu, index > first_chunk, lead,
                 grid_.forward ? std::max(chunk.taps - 1, 0) : 0, buffer, &lookahead});
      }
    }
    if (!is_updat || ++counters[first] < cut_.shares) return;
    for (int64_t strip = first; strip < end; ++strip) finish_gradient(strip, weights, buffer, tensors.result);
  }

  // Each phase sweeps the tensors once, so its next chunk lies about one chunk's share further on.
  Lookahead look_past(int64_t chunk, int64_t products, const Tensors& tensors) const {
    const auto [place, count] = positions_.place_in_phase(chunk);
    const bool of_results = count == positions_.chunk_count() && all_result_bytes_ > all_source_bytes_;
    const double span = (of_results ? all_result_bytes_ : all_source_bytes_) / count;
    const double bytes_per_product = span / std::max<int64_t>(products * kChunkPositions, 1);
    return {reinterpret_cast<uintptr_t>(of_results ? tensors.result : tensors.source) + uintptr_t(span * (place + 1)),
            bytes_per_product <= kMostBytesPerProduct ? float(bytes_per_product) : 0};
  }

  StripWeights filter_and(const Strip& strip, float* weights, const void* filter) const {
    const int64_t row = round_up(strip.channel_count, kernels_.lanes);
    return {grid_,          strip,   table_of(tap_places_),    taps_.live.size, strip.feeds * row, row,
            kernels_.lanes, weights, const_cast<void*>(filter)};
  }

  void pack_weights(int64_t index, const void* filter, float* weights) const {
    const Strip& strip = strips_[index];
    const int64_t count = tiling_->weights_of(strip);
    float* own = weights + strip.first_weight * taps_.live.size;
    if (tiling_->is_diagonal) {
      for (int64_t tap = 0; tap < taps_.live.size; ++tap) {
        kernels_.in_place.gather(filter, &first_taps_[strip.first_weight], taps_.live[tap], own + tap * count, count);
      }
      return;
    }
    kernels_.in_place.pack_weights(filter_and(strip, own, filter));
    if (tiling_->has_dot_products) kernels_.in_place.pair_weights(filter_and(strip, own, filter));
  }

  void finish_gradient(int64_t index, float* weights, float* buffer, void* filter) const {
    const Strip& strip = strips_[index];
    const int64_t count = tiling_->weights_of(strip);
    float* own = weights + strip.first_weight * taps_.live.size;
    for (int64_t share = 1; share < cut_.shares; ++share)
      kernels_.add(own + share * weight_count_, own, count * taps_.live.size);
    if (tiling_->is_diagonal) {
      std::fill_n(buffer, count, 0.0f);  // for the taps that are not live
      for (int32_t tap = 0; tap < taps_.filter_count && taps_.live.size < taps_.filter_count; ++tap) {
        kernels_.in_place.scatter(buffer, &first_taps_[strip.first_weight], tap, filter, count);
      }
      for (int64_t tap = 0; tap < taps_.live.size; ++tap) {
        kernels_.in_place.scatter(own + tap * count, &first_taps_[strip.first_weight], taps_.live[tap], filter, count);
      }
      return;
    }
    kernels_.in_place.unpack_weights(filter_and(strip, own, filter));
  }

  const Problem call_;
  const Isa& isa_;
  const Kernels& kernels_;
  const ChannelGrid& grid_;
  const std::shared_ptr<const StripTiling> tiling_;
  const Table<Strip> strips_;
  const Positions positions_;
  const Taps taps_;
  const int64_t weight_count_, source_bytes_, result_bytes_;
  const double all_source_bytes_, all_result_bytes_;
  const StripCut cut_;
  std::vector<int32_t> tap_places_;  // among the live ones
  std::vector<int32_t> first_taps_;  // of the diagonal strips' pairs, in the filter
  // In bytes. A workspace holds the two tables of addresses, the spare row of results, and a buffer.
  int64_t zeros_at_, workspaces_at_, weights_at_;
  Sections workspace_;
};

}  // namespace

std::shared_ptr<const Pass> make_in_place_pass(const bs_plan& plan, const Problem& call, const Isa& isa,
                                               std::shared_ptr<const StripTiling> strips, double cycles,
                                               int32_t threads) {
  return std::make_shared<InPlacePass>(plan, call, isa, std::move(strips), cycles, threads);
}

}  // namespace blocksparse::cpu
