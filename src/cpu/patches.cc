// For each band and each pair of parts, a task transforms its group's sources, then takes each strip through them a row
// of points at a time. Weights are transformed just before their use, since all points' would be up to 9 times the
// filter.
#include "cpu/patches.h"

#include "cpu/parallel.h"

namespace blocksparse::cpu {
namespace {

// Of the buffer between the transforms of columns and of rows, which should stay in the first-level cache.
constexpr int64_t kStripeVectors = 320;

// Rows that lie an odd number of cache lines apart spread over the sets of a cache.
int64_t in_odd_lines(int64_t floats) {
  constexpr int64_t kLine = kCacheLine / sizeof(float);
  return (ceil_div(floats, kLine) | 1) * kLine;
}

// A part of each axis.
struct Subfilter {
  const AxisPart &y, &x;
  std::vector<int32_t> taps;  // [row][column]
  int64_t point_step;         // in floats
};

class PatchPass final : public Pass {
 public:
  PatchPass(const bs_plan& plan, const Problem& call, const Isa& isa, std::shared_ptr<const StripTiling> strips,
            PatchChoice choice);

  size_t scratch_bytes() const override {
    const int64_t sets = choice_.has_own_weights ? 0 : call_.pass == BS_UPDAT ? choice_.shares : 1;
    return kCacheLine + counter_bytes_ + choice_.workers * workspace_.bytes() + sets * weight_count_ * sizeof(float);
  }

  std::string explain() const override {
    return join(pass_name(call_.pass), " on ", isa_.name, " by Winograd's patches of ", choice_.axes[0].results, "x",
                choice_.axes[1].results, ": ", subfilters_.size(), " subfilters; ", tiling_->strips.size(),
                tiling_->halves.empty() ? "" : " folded", " strips in ", groups_.size(), " groups; ", band_count(),
                " bands of ", choice_.samples, " samples by ", choice_.lengths[0], "x", choice_.lengths[1],
                " positions; ", groups_.size() * choice_.shares, " tasks on ", choice_.workers, " threads; ",
                scratch_bytes(), " bytes of scratch");
  }

  void run(const Tensors& tensors, const bs_threads* threads) const override;

 private:
  class Task;
  enum Member { kSources, kResults, kPoints, kBuffer, kSourceStripes, kResultStripes, kOwnWeights, kHalfWeights };

  int64_t bands_along(int axis) const { return ceil_div(choice_.axes[axis].positions, choice_.lengths[axis]); }
  int64_t band_count() const { return ceil_div(call_.batch, choice_.samples) * bands_along(0) * bands_along(1); }

  const Problem call_;
  const Isa& isa_;
  const Kernels& kernels_;
  const ChannelGrid& grid_;
  const std::shared_ptr<const StripTiling> tiling_;
  const PatchChoice choice_;
  const std::vector<StripGroup>& groups_;
  const int64_t taps_, weight_count_, counter_bytes_;
  std::vector<Subfilter> subfilters_;
  std::vector<int32_t> every_tap_;
  std::vector<std::vector<int32_t>> feed_offsets_;  // of each strip
  int64_t vector_step_ = 0;                         // from one vector of channels to the next
  Sections workspace_;
};

PatchPass::PatchPass(const bs_plan& plan, const Problem& call, const Isa& isa,
                     std::shared_ptr<const StripTiling> strips, PatchChoice choice)
    : call_(call),
      isa_(isa),
      kernels_(isa.kernels[call.dtype]),
      grid_(plan.channel_grid(call.pass)),
      tiling_(std::move(strips)),
      choice_(std::move(choice)),
      groups_(choice_.grouping->groups),
      taps_(plan.image.mpq.taps()),
      weight_count_(tiling_->weight_count * taps_),
      counter_bytes_(round_up(tiling_->strips.size() * sizeof(int32_t), kCacheLine)),
      every_tap_(count_to(taps_)) {
  const auto& [height, width] = choice_.axes;
  const int64_t lanes = kernels_.lanes;
  int64_t most_patches = 0, most_points = 0, most_weights = 0;
  for (const AxisPart& y : height.parts) {
    for (const AxisPart& x : width.parts) {
      const int64_t patches = choice_.samples * height.patches_in(y, std::min(choice_.lengths[0], height.positions)) *
                              width.patches_in(x, std::min(choice_.lengths[1], width.positions));
      Subfilter& subfilter = subfilters_.emplace_back(Subfilter{y, x, {}, in_odd_lines(patches * lanes)});
      for (int32_t row : y.taps) {
        for (int32_t column : x.taps) subfilter.taps.push_back(row * width.row.filter_size + column);
      }
      const int64_t points = x.winograd->size.points();
      vector_step_ = std::max(vector_step_, in_odd_lines(y.winograd->size.points() * points * subfilter.point_step));
      most_patches = std::max(most_patches, patches), most_points = std::max(most_points, points);
    }
  }
  for (const StripGroup& group : groups_) {
    for (const Strip& strip : table_of(tiling_->strips).slice(group.first_strip, group.strip_count)) {
      most_weights = std::max(most_weights, tiling_->weights_of(strip));
      std::vector<int32_t>& offsets = feed_offsets_.emplace_back();
      for (int32_t channel : Table<int32_t>{strip.feed_channels, strip.feeds}) {
        const auto window = std::lower_bound(group.windows.begin(), group.windows.end(), channel / lanes);
        offsets.push_back((window - group.windows.begin()) * vector_step_ + channel % lanes);
      }
    }
  }
  const int64_t real = sizeof(float), stripe_bytes = most_patches * sizeof(Stripe);
  workspace_ = {choice_.grouping->most_windows * vector_step_ * real,
                kernels_.patches.strip_vectors * vector_step_ * real,
                in_odd_lines(most_weights) * most_points * real,
                kStripeVectors * lanes * real,
                stripe_bytes,
                stripe_bytes,
                choice_.has_own_weights ? most_weights * taps_ * real : 0,
                tiling_->halves.empty() ? 0 : 2 * most_weights * taps_ * real};
}

class PatchPass::Task {
 public:
  Task(const PatchPass& pass, const Tensors& tensors, bool relu, std::atomic<int32_t>* counters, int worker,
       int64_t task)
      : pass_(pass),
        choice_(pass.choice_),
        kernels_(pass.kernels_),
        products_(pass.tiling_->halves.empty() ? kernels_.patches.whole : kernels_.patches.folded),
        tensors_(tensors),
        relu_(relu),
        is_updat_(pass.call_.pass == BS_UPDAT),
        counters_(counters),
        workspace_(reinterpret_cast<char*>(counters) + pass.counter_bytes_ + worker * pass.workspace_.bytes()),
        weights_(reinterpret_cast<float*>(workspace_ + (choice_.workers - worker) * pass.workspace_.bytes())),
        share_(task % choice_.shares),
        group_(pass.groups_[task / choice_.shares]),
        rotation_(int64_t{worker} * group_.strip_count / choice_.workers) {}

  void run() {
    const int64_t first = part_start(pass_.band_count(), choice_.shares, share_);
    const int64_t end = part_start(pass_.band_count(), choice_.shares, share_ + 1);
    for (int64_t band = first; band < end; ++band) {
      for (const Subfilter& subfilter : pass_.subfilters_) {
        subfilter_ = &subfilter;
        map_stripes(band);
        for_each_stripe(Side::kSources, group_.windows.size(),
                        [&](int64_t i) { return group_.windows[i] * kernels_.lanes; });
        // Threads that begin the same group start at different strips, and so share the packing of its weights.
        for (int32_t turn = 0; turn < group_.strip_count; ++turn) {
          const int32_t index = group_.first_strip + (turn + rotation_) % group_.strip_count;
          const bool is_first = band == first && &subfilter == &pass_.subfilters_.front();
          const bool is_last = band == end - 1 && &subfilter == &pass_.subfilters_.back();
          is_updat_ ? correlate(index, is_first, is_last) : multiply(index);
        }
      }
    }
  }

 private:
  enum class Side { kSources, kGradients, kResults };

  template <typename T = float>
  T* member(Member which) const {
    return reinterpret_cast<T*>(workspace_ + pass_.workspace_.start(which));
  }

  float* weights_of(const Strip& strip, int64_t share) const {
    if (choice_.has_own_weights) return member(kOwnWeights);
    return weights_ + share * pass_.weight_count_ + strip.first_weight * pass_.taps_;
  }

  // From the filter, or to the filter's gradient.
  void move_weights(int32_t index) const {
    const int64_t taps = pass_.taps_, lanes = kernels_.lanes;
    const auto move = [&](const Strip& strip, float* weights) {
      (is_updat_ ? kernels_.in_place.unpack_weights : kernels_.in_place.pack_weights)(
          {pass_.grid_, strip, table_of(pass_.every_tap_), taps, lanes, taps * lanes, strip.feeds * taps * lanes,
           weights, is_updat_ ? tensors_.result : const_cast<void*>(tensors_.operand)});
    };
    const StripTiling& tiling = *pass_.tiling_;
    float* weights = weights_of(tiling.strips[index], 0);
    if (tiling.halves.empty()) return move(tiling.strips[index], weights);
    for (const Strip& half : table_of(tiling.halves).slice(2 * index, 2)) {
      if (is_updat_) kernels_.patches.unfold(member(kHalfWeights), weights, half.feeds / 2, taps);
      move(half, member(kHalfWeights));
      if (!is_updat_) kernels_.patches.fold(member(kHalfWeights), weights, half.feeds / 2, taps);
      weights += half.feeds / 2 * taps * lanes;
    }
  }

  void map_stripes(int64_t band) {
    const PatchAxis &height = choice_.axes[0], &width = choice_.axes[1];
    const AxisPart &y = subfilter_->y, &x = subfilter_->x;
    int64_t first[2], end[2];
    for (int axis = 1; axis >= 0; band /= pass_.bands_along(axis--)) {
      first[axis] = band % pass_.bands_along(axis) * choice_.lengths[axis];
      end[axis] = std::min(first[axis] + choice_.lengths[axis], choice_.axes[axis].positions);
    }
    const WinogradSize& size = x.winograd->size;
    const int64_t most = (kStripeVectors / y.winograd->size.points() - size.taps + 1) / size.results;
    stripes_ = patches_ = 0;
    const int64_t first_sample = band * choice_.samples;
    for (int64_t sample = first_sample; sample < std::min(first_sample + choice_.samples, pass_.call_.batch);
         ++sample) {
      height.for_each_run(y, first[0], end[0], 1, [&](int64_t top, int32_t) {
        width.for_each_run(x, first[1], end[1], most, [&](int64_t left, int32_t count) {
          for (const bool of_sources : {true, false}) {
            const Span rows = height.span(y, top, 1, of_sources), columns = width.span(x, left, count, of_sources);
            const auto side = of_sources ? &AxisRow::source_size : &AxisRow::result_size;
            const int64_t pixel = (sample * (height.row.*side) + rows.start) * (width.row.*side) + columns.start;
            member<Stripe>(of_sources ? kSourceStripes : kResultStripes)[stripes_] = {
                pixel * channels(of_sources),
                (1u << rows.end) - (1u << rows.first),
                columns.first,
                columns.end,
                count,
                patches_};
          }
          ++stripes_, patches_ += count;
        });
      });
    }
  }

  int64_t channels(bool of_sources) const {
    return of_sources ? pass_.grid_.source_channels : pass_.grid_.result_channels;
  }

  // Moves `vectors` vectors of channels between a tensor and the points.
  template <typename FirstChannel>
  void for_each_stripe(Side side, int64_t vectors, FirstChannel first_channel, int64_t end_channel = 0) const {
    const bool of_sources = side == Side::kSources;
    const AxisPart &y = subfilter_->y, &x = subfilter_->x;
    const auto& [height, width] = choice_.axes;
    const auto step = of_sources ? &AxisRow::source_step : &AxisRow::result_step;
    const int64_t pixel = channels(of_sources),
                  row = pixel * (of_sources ? width.row.source_size : width.row.result_size);
    const int64_t lanes = kernels_.lanes, bytes = element_bytes(pass_.call_.dtype);
    const int64_t column = y.winograd->size.points() * lanes;
    const void* tensor = of_sources ? tensors_.source : is_updat_ ? tensors_.operand : tensors_.result;
    const Stripe* stripes = member<Stripe>(of_sources ? kSourceStripes : kResultStripes);
    if (of_sources) end_channel = pixel;

    StripeTransform columns{};
    columns.row_step = height.row.*step * height.spacing * row;
    columns.column_step = width.row.*step * width.spacing * pixel;
    columns.buffer = member(kBuffer);
    columns.relu = relu_ && y.is_last && x.is_last;
    columns.add = !y.is_first || !x.is_first;
    const Transform::Rows buffer{columns.buffer, column, x.winograd->size.results * column};
    for (int64_t index = 0; index < stripes_; ++index) {
      const Stripe& stripe = columns.stripe = stripes[index];
      columns.columns = stripe.patches * x.winograd->size.results + (of_sources ? x.winograd->size.taps - 1 : 0);
      for (int64_t vector = 0; vector < vectors; ++vector) {
        const int64_t channel = first_channel(vector);
        columns.channels = static_cast<char*>(const_cast<void*>(tensor)) + channel * bytes;
        columns.bias =
            tensors_.epilogue.bias ? static_cast<const char*>(tensors_.epilogue.bias) + channel * bytes : nullptr;
        columns.width = std::min(lanes, end_channel - channel);
        columns.lead = vector + 1 < vectors   ? first_channel(vector + 1) - channel
                       : index + 1 < stripes_ ? stripes[index + 1].offset - stripe.offset + first_channel(0) - channel
                                              : stripes[0].offset - stripe.offset + lanes;
        const Transform::Rows points{
            member(of_sources ? kSources : kResults) + vector * pass_.vector_step_ + stripe.first_patch * lanes,
            subfilter_->point_step, lanes, x.winograd->size.points() * subfilter_->point_step};
        if (side == Side::kResults) {
          x.winograd->collect_results({points, buffer, stripe.patches, column, false});
          y.winograd->collect_stripe(columns);
        } else {
          (of_sources ? y.winograd->spread_source_stripe : y.winograd->spread_result_stripe)(columns);
          (of_sources ? x.winograd->spread_sources
                      : x.winograd->spread_results)({buffer, points, stripe.patches, column, false});
        }
      }
    }
  }

  void move_results(const Strip& strip) const {
    for_each_stripe(
        is_updat_ ? Side::kGradients : Side::kResults, ceil_div(strip.channel_count, kernels_.lanes),
        [&](int64_t vector) { return strip.first_channel + vector * kernels_.lanes; },
        strip.first_channel + strip.channel_count);
  }

  // Calls visit(weights, product) for each row of points.
  template <typename Visit>
  void for_each_row(int32_t index, float* weights, Visit visit) const {
    const Strip& strip = pass_.tiling_->strips[index];
    const Winograd& y = *subfilter_->y.winograd;
    const int64_t length = pass_.tiling_->weights_of(strip);
    const int32_t points = subfilter_->x.winograd->size.points(),
                  vectors = ceil_div(strip.channel_count, kernels_.lanes);
    const int32_t first_half = pass_.tiling_->halves.empty() ? 0 : pass_.tiling_->halves[2 * index].feeds / 2;
    int64_t tap_offsets[kMostWinogradTaps * kMostWinogradTaps];
    for (size_t tap = 0; tap < subfilter_->taps.size(); ++tap)
      tap_offsets[tap] = subfilter_->taps[tap] * kernels_.lanes;
    for (int64_t row = 0; row < y.size.points(); ++row) {
      const int64_t at = row * points * subfilter_->point_step;
      visit(WeightRow{weights, tap_offsets, y.weight_factors + row * y.size.taps, y.size.taps, member(kPoints), length,
                      pass_.taps_ * kernels_.lanes, in_odd_lines(length)},
            PatchProduct{member(kSources) + at, pass_.feed_offsets_[index].data(), member(kPoints),
                         member(kResults) + at, strip.feeds, vectors, points, patches_, subfilter_->point_step,
                         pass_.vector_step_, in_odd_lines(length), first_half});
    }
  }

  void multiply(int32_t index) const {
    const Strip& strip = pass_.tiling_->strips[index];
    const auto pack = [&] { move_weights(index); };
    choice_.has_own_weights ? pack() : do_once(counters_[index], pack);
    for_each_row(index, weights_of(strip, 0), [&](const WeightRow& weights, const PatchProduct& product) {
      subfilter_->x.winograd->spread_weight_row(weights);
      products_.multiply(product);
    });
    move_results(strip);
  }

  // Each share has sums of its own. The task that finishes a strip last adds them in a fixed order.
  void correlate(int32_t index, bool is_first, bool is_last) const {
    const Strip& strip = pass_.tiling_->strips[index];
    const int64_t count = pass_.tiling_->weights_of(strip) * pass_.taps_;
    move_results(strip);
    if (is_first) std::fill_n(weights_of(strip, share_), count, 0.0f);
    for_each_row(index, weights_of(strip, share_), [&](const WeightRow& weights, const PatchProduct& product) {
      products_.correlate(product);
      subfilter_->x.winograd->collect_weight_row(weights);
    });
    if (!is_last || ++counters_[index] < choice_.shares) return;
    for (int64_t share = 1; share < choice_.shares; ++share) {
      kernels_.add(weights_of(strip, share), weights_of(strip, 0), count);
    }
    move_weights(index);
  }

  const PatchPass& pass_;
  const PatchChoice& choice_;
  const Kernels& kernels_;
  const PatchProducts& products_;
  const Tensors& tensors_;
  const bool relu_, is_updat_;
  std::atomic<int32_t>* const counters_;
  char* const workspace_;
  float* const weights_;
  const int64_t share_;
  const StripGroup& group_;
  const int32_t rotation_;
  // Of the band in hand:
  const Subfilter* subfilter_ = nullptr;
  int32_t stripes_ = 0, patches_ = 0;
};

void PatchPass::run(const Tensors& tensors, const bs_threads* threads) const {
  std::atomic<int32_t>* counters = make_counters(tensors.scratch, tiling_->strips.size());
  run_tasks(threads, choice_.workers, groups_.size() * choice_.shares, [&](int worker, int64_t task) {
    Task(*this, tensors, tensors.epilogue.activation == BS_RELU, counters, worker, task).run();
  });
}

}  // namespace

std::shared_ptr<const Pass> make_patch_pass(const bs_plan& plan, const Problem& call, const Isa& isa,
                                            std::shared_ptr<const StripTiling> strips, PatchChoice choice) {
  return std::make_shared<PatchPass>(plan, call, isa, std::move(strips), std::move(choice));
}

}  // namespace blocksparse::cpu
