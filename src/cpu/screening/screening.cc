#include "cpu/screening/screening.h"

#include <cstring>
#include <limits>

namespace blocksparse::cpu {
namespace {

// A product of a lone result costs about as much as a transform saves on this many.
constexpr int64_t kLoneProductCost = 128;
// Scattered zeros are all but certain not to leave a side of the filter empty among this many other weights.
constexpr int64_t kLeastWeightsBesideMask = 48;

enum Signs { kNone, kPositive, kNegative, kBoth };

// Each dtype is read as a signed integer of its size, whose first bit is the sign as well.
template <typename Bits>
bool is_zero(const Bits* value) {
  Bits bits;
  std::memcpy(&bits, value, sizeof bits);
  return (bits & std::numeric_limits<Bits>::max()) == 0;
}

// Stops as soon as it has seen both.
template <typename Bits>
[[gnu::always_inline]] inline int signs_of(const Bits* values, int64_t count) {
  typedef Bits Vector __attribute__((vector_size(16)));
  typedef uint64_t Halves __attribute__((vector_size(16)));
  constexpr int64_t kLanes = sizeof(Vector) / sizeof(Bits);
  constexpr uint64_t kEachLane = ~uint64_t{0} / std::numeric_limits<std::make_unsigned_t<Bits>>::max();
  uint64_t seen = 0;  // Signs, lane by lane
  const auto add = [&](const Bits* first, int64_t lanes) {
    Vector bits{};
    std::memcpy(&bits, first, lanes * sizeof(Bits));
    const Vector flipped = bits ^ std::numeric_limits<Bits>::min();
    const auto signs = (Halves)(((bits > 0) & Bits{kPositive}) | ((flipped > 0) & Bits{kNegative}));
    seen |= signs[0] | signs[1];
  };
  const auto has = [&](Signs sign) { return seen & kEachLane * sign ? sign : kNone; };
  for (int64_t done = 0; done + kLanes < count; done += kLanes) {
    add(values + done, kLanes);
    if (has(kPositive) && has(kNegative)) return kBoth;
  }
  count >= kLanes ? add(values + count - kLanes, kLanes) : add(values, count);
  return has(kPositive) | has(kNegative);
}

// The filters of one direction's results.
template <typename Bits>
class Filters {
 public:
  Filters(const ChannelGrid& grid, const ImageGrid& image, const Bits* weights)
      : grid_(grid), image_(image), weights_(weights), taps_(image.taps()) {}

  // Whether is_found(result) holds for one of those whose first pair leaves a doubt. The first and the last tap are
  // opposite corners, so between them they lie on every side of the filter.
  template <bool kMindsSigns, typename IsFound>
  bool any_doubtful(IsFound is_found) const {
    const int64_t taps = taps_;
    for (int32_t index = 0; index < grid_.items.size; ++index) {
      const Item item = grid_.items[index];
      if (item.link_count == 0) continue;
      const Link& link = grid_.links[item.first_link];
      const BlockView block = grid_.view(link);
      const Bits* first = weights_ + block.first_pair * taps;
      const int32_t* places = &grid_.places[link.first_place];
      for (int32_t row = 0; row < item.result_count; ++row) {
        const Bits* pair = first + places[row] * (block.result_step * taps);
        if (!is_zero(pair) && !is_zero(pair + taps - 1) && (!kMindsSigns || signs_of(pair, taps) == kBoth)) continue;
        if (is_found(ResultRow{index, row})) return true;
      }
    }
    return false;
  }

  [[gnu::noinline]] bool has_one_sign(ResultRow result) const {
    int signs = kNone;
    any_pair(result, [&](const Bits* pair) { return (signs |= signs_of(pair, taps_)) == kBoth; });
    return signs == kPositive || signs == kNegative;
  }

  // Whether the filter has that many weights besides zeros, and none at one end of some axis.
  [[gnu::noinline]] bool has_empty_side(ResultRow result, int64_t least_weights) const {
    constexpr int kAllSides = 0b111111;
    int sides = 0;
    int64_t weights = 0;
    const bool has_all = any_pair(result, [&](const Bits* pair) {
      if (signs_of(pair, taps_) == kNone) return false;
      for (int32_t depth = 0; depth < image_.axes[0].filter_size; ++depth) {
        for (int32_t row = 0; row < image_.axes[1].filter_size; ++row) {
          for (int32_t column = 0; column < image_.axes[2].filter_size; ++column) {
            if (is_zero(pair++)) continue;
            ++weights;
            sides |= sides_at(0, depth) | sides_at(1, row) | sides_at(2, column);
          }
        }
      }
      return sides == kAllSides;
    });
    return !has_all && weights >= least_weights;
  }

 private:
  // A bit for each end of each axis.
  int sides_at(int axis, int32_t tap) const {
    return ((tap == 0) | (tap == image_.axes[axis].filter_size - 1) << 1) << 2 * axis;
  }

  template <typename IsFound>
  bool any_pair(ResultRow result, IsFound is_found) const {
    const Item& item = grid_.items[result.item];
    for (const Link& link : grid_.links.slice(item.first_link, item.link_count)) {
      const BlockView block = grid_.view(link);
      const int64_t first = block.first_pair + int64_t{grid_.places[link.first_place + result.row]} * block.result_step;
      for (int64_t source = 0; source < block.source_count; ++source) {
        if (is_found(weights_ + (first + source * block.source_step) * taps_)) return true;
      }
    }
    return false;
  }

  const ChannelGrid& grid_;
  const ImageGrid& image_;
  const Bits* weights_;
  const int64_t taps_;
};

template <typename Bits>
bool are_all_zero(const Bits* values, int64_t count, int64_t step) {
  for (int64_t i = 0; i < count; ++i) {
    if (!is_zero(values + i * step)) return false;
  }
  return true;
}

template <typename Bits>
Screening screen_filter(const bs_plan& plan, int32_t pass, const Bits* weights) {
  const ImageGrid& image = plan.image_grid(pass);
  const int64_t pairs = plan.channels->sizes.pairs, taps = image.taps();
  if (signs_of(weights, pairs * taps) == kNone) return {};
  for (int64_t tap = 0; tap < taps; ++tap) {
    if (are_all_zero(weights + tap, pairs, taps)) return {true, {}};
  }

  // A mask may spare some sources, as it does the channels that condition a model.
  const Filters<Bits> of_sources(plan.channel_grid(pass == BS_FPROP ? BS_BPROP : BS_FPROP), image, weights);
  const auto is_masked = [&](ResultRow source) { return of_sources.has_empty_side(source, kLeastWeightsBesideMask); };
  if (of_sources.template any_doubtful<false>(is_masked)) return {true, {}};

  const ChannelGrid& grid = plan.channel_grid(pass);
  const Filters<Bits> of_results(grid, image, weights);
  std::vector<ResultRow> results;
  int64_t lone_pairs = 0;
  const bool are_many = of_results.template any_doubtful<true>([&](ResultRow result) {
    if (!of_results.has_one_sign(result) && !of_results.has_empty_side(result, 1)) return false;
    results.push_back(result);
    lone_pairs += grid.items[result.item].feed_count;
    return lone_pairs * kLoneProductCost > pairs;
  });
  return are_many ? Screening{true, {}} : Screening{false, std::move(results)};
}

// The filter gradient sees no weights, and so no mask. But its sums are free of an image's later sources only where the
// loss leaves out the later results, and then the output gradient is zero at that end of the image.
template <typename Bits>
Screening screen_gradient(const bs_plan& plan, const Problem& problem, const Bits* gradient) {
  const int64_t channels = plan.channels->sizes.out_channels, positions = plan.image.mpq.result_positions();
  const bool is_last = problem.layout == BS_CHANNELS_LAST;
  const int64_t channel_step = is_last ? 1 : positions, last_position = (positions - 1) * (is_last ? channels : 1);
  for (int64_t sample = 0; sample < problem.batch; ++sample, gradient += channels * positions) {
    const bool leaves_out_an_end = are_all_zero(gradient, channels, channel_step) ||
                                   are_all_zero(gradient + last_position, channels, channel_step);
    if (leaves_out_an_end && signs_of(gradient, channels * positions) != kNone) return {true, {}};
  }
  return {};
}

template <typename Bits>
Screening screen_as(const bs_plan& plan, const Problem& problem, const void* operand) {
  const auto* values = static_cast<const Bits*>(operand);
  return problem.pass == BS_UPDAT ? screen_gradient(plan, problem, values) : screen_filter(plan, problem.pass, values);
}

}  // namespace

Screening screen(const bs_plan& plan, const Problem& problem, const void* operand) {
  return (problem.dtype == BS_FLOAT32 ? screen_as<int32_t> : screen_as<int16_t>)(plan, problem, operand);
}

}  // namespace blocksparse::cpu
