// For each band and each subfilter, a task transforms its group's sources, then takes each tile through them a row of
// points at a time.
//
// Weights, prepared ones too, are kept packed and transformed just before their use. At all points they would be up to
// 9 times a 3x3 filter, and a vector of them takes fewer cycles to compute than to fetch from beyond the second-level
// cache.
#include "cpu/winograd_2d/driver.h"

#include <numeric>

#include "cpu/winograd_2d/kernels.h"

namespace blocksparse::cpu {
namespace {

// Of the buffer between the transforms of columns and of rows, which should stay in the first-level cache.
constexpr int64_t kBufferVectors = 320;

// Rows that lie an odd number of cache lines apart spread over the sets of a cache.
int64_t in_odd_lines(int64_t floats) { return (ceil_div(floats, kLineFloats) | 1) * kLineFloats; }

// A part of each axis, and their kernels. Columns are transformed along the height, and rows along the width.
struct Subfilter {
  const AxisPart &y, &x;
  const ColumnTransforms& columns;
  const ImageTransforms& rows;
  std::vector<int64_t> tap_offsets;  // [row][column], in a feed's packed weights
  int64_t point_step;                // in floats
};

class Winograd2dPass final : public Pass {
 public:
  Winograd2dPass(const Request& request, std::shared_ptr<const PatchTiling> tiling, PatchChoice choice);

  bool has_transform() const override { return true; }

 private:
  class Step;
  enum WorkspaceSection {
    kSources,
    kResults,
    kPoints,
    kBuffer,
    kSourceRuns,
    kResultRuns,
    kPrivateWeights,
    kHalfWeights
  };

  std::string describe() const override {
    return join("2-D Winograd on patches of ", choice_.axes[0].results, "x", choice_.axes[1].results, ": ",
                subfilters_.size(), " subfilters; ", tiling_->describe(), "; ", band_count(), " bands of ",
                choice_.samples, " samples by ", choice_.lengths[0], "x", choice_.lengths[1], " positions");
  }
  void run_task(const Task& task) const override;

  int64_t bands_along(int axis) const { return ceil_div(choice_.axes[axis].positions, choice_.lengths[axis]); }
  int64_t band_count() const { return ceil_div(call_.batch, choice_.samples) * bands_along(0) * bands_along(1); }

  float* weights_of(const Task& task, const VectorTile& tile, int64_t split) const {
    if (has_private_weights(task)) return in_workspace<float>(task, kPrivateWeights);
    return reinterpret_cast<float*>(partial_sum(task, split)) + tile.first_weight * taps_;
  }
  void move_weights(const Task& task, int32_t index) const;

  const PatchKernels& kernels_;
  const std::shared_ptr<const PatchTiling> tiling_;
  const PatchChoice choice_;
  const int64_t taps_;
  std::vector<int32_t> every_tap_;
  std::vector<Subfilter> subfilters_;
  std::vector<std::vector<int32_t>> feed_offsets_;  // of each tile
  int64_t vector_step_ = 0;                         // from one vector of channels to the next
};

Winograd2dPass::Winograd2dPass(const Request& request, std::shared_ptr<const PatchTiling> tiling, PatchChoice choice)
    : Pass(request, choice.tasks),
      kernels_(request.kernels<PatchKernels>()),
      tiling_(std::move(tiling)),
      choice_(std::move(choice)),
      taps_(request.image.taps()),
      every_tap_(taps_) {
  std::iota(every_tap_.begin(), every_tap_.end(), 0);
  const auto& [height, width] = choice_.axes;
  const int64_t lanes = common_.lanes;
  int64_t most_patches = 0, most_points = 0, most_weights = 0;
  for (const AxisPart& y : height.parts) {
    for (const AxisPart& x : width.parts) {
      const int64_t patches = choice_.samples * height.patches_in(y, std::min(choice_.lengths[0], height.positions)) *
                              width.patches_in(x, std::min(choice_.lengths[1], width.positions));
      Subfilter& subfilter = subfilters_.emplace_back(Subfilter{y,
                                                                x,
                                                                request.kernels<BySize<ColumnTransforms>>()[*y.size],
                                                                request.kernels<BySize<ImageTransforms>>()[*x.size],
                                                                {},
                                                                in_odd_lines(patches * lanes)});
      for (int32_t row : y.taps) {
        for (int32_t column : x.taps) subfilter.tap_offsets.push_back((row * width.row.filter_size + column) * lanes);
      }
      const int64_t points = x.size->points();
      vector_step_ = std::max(vector_step_, in_odd_lines(y.size->points() * points * subfilter.point_step));
      most_patches = std::max(most_patches, patches), most_points = std::max(most_points, points);
    }
  }
  for (const TileGroup& group : choice_.grouping->groups) {
    for (const VectorTile& tile : table_of(tiling_->tiles).slice(group.first_tile, group.tile_count)) {
      most_weights = std::max(most_weights, tiling_->weights_of(tile));
      std::vector<int32_t>& offsets = feed_offsets_.emplace_back();
      for (int32_t channel : Table<int32_t>{tile.feed_channels, tile.feeds}) {
        const auto window = std::lower_bound(group.windows.begin(), group.windows.end(), channel / lanes);
        offsets.push_back((window - group.windows.begin()) * vector_step_ + channel % lanes);
      }
    }
  }
  const int64_t real = sizeof(float), run_bytes = most_patches * sizeof(PatchRun);
  reserve({choice_.grouping->most_windows * vector_step_ * real, kPatchVectors * vector_step_ * real,
           in_odd_lines(most_weights) * most_points * real, kBufferVectors * lanes * real, run_bytes, run_bytes,
           choice_.has_private_weights ? most_weights * taps_ * real : 0,
           tiling_->is_folded() ? 2 * most_weights * taps_ * real : 0},
          {int64_t(tiling_->tiles.size()),
           tiling_->weight_count * taps_ * real,
           choice_.has_private_weights,
           &kernels_,
           {}});
}

// From the filter, or to the filter's gradient.
void Winograd2dPass::move_weights(const Task& task, int32_t index) const {
  const bool is_updat = call_.pass == BS_UPDAT;
  const int64_t lanes = common_.lanes;
  const auto move = [&](const VectorTile& tile, float* weights) {
    (is_updat ? common_.unpack_tile_weights : common_.pack_tile_weights)(
        {grid_, tile, table_of(every_tap_), taps_, lanes, taps_ * lanes, tile.feeds * taps_ * lanes, weights,
         is_updat ? task.result : const_cast<void*>(task.operand)});
  };
  float *weights = weights_of(task, tiling_->tiles[index], 0), *unfolded = in_workspace<float>(task, kHalfWeights);
  if (!tiling_->is_folded()) return move(tiling_->tiles[index], weights);
  for (const VectorTile& half : table_of(tiling_->halves).slice(2 * index, 2)) {
    if (is_updat) kernels_.unfold(unfolded, weights, half.feeds / 2, taps_);
    move(half, unfolded);
    if (!is_updat) kernels_.fold(unfolded, weights, half.feeds / 2, taps_);
    weights += half.feeds / 2 * taps_ * lanes;
  }
}

// A task's work on one band and one subfilter.
class Winograd2dPass::Step {
 public:
  Step(const Winograd2dPass& pass, const Task& task, const Subfilter& subfilter, int64_t band)
      : pass_(pass),
        task_(task),
        subfilter_(subfilter),
        products_(pass.tiling_->is_folded() ? pass.kernels_.folded : pass.kernels_.whole),
        lanes_(pass.common_.lanes) {
    map_runs(band);
  }

  void transform_sources(const TileGroup& group) const {
    transform<Side::kSources>(
        group.windows.size(), [&](int64_t i) { return group.windows[i] * lanes_; }, pass_.grid_.source_channels);
  }

  void multiply(int32_t index) const {
    const VectorTile& tile = pass_.tiling_->tiles[index];
    const auto pack = [&] { pass_.move_weights(task_, index); };
    pass_.has_private_weights(task_) ? pack() : do_once(task_.counters[index], pack);
    for_each_row(index, pass_.weights_of(task_, tile, 0), [&](const WeightRow& weights, const PatchProduct& product) {
      pass_.kernels_.weights[*subfilter_.x.size].weights_to_points(weights);
      products_.multiply(product);
    });
    transform<Side::kResults>(tile);
  }

  void correlate(int32_t index, bool is_first, bool is_last) const {
    const VectorTile& tile = pass_.tiling_->tiles[index];
    const int64_t count = pass_.tiling_->weights_of(tile) * pass_.taps_;
    float* sums = pass_.weights_of(task_, tile, task_.split);
    transform<Side::kGradients>(tile);
    if (is_first) std::fill_n(sums, count, 0.0f);
    for_each_row(index, sums, [&](const WeightRow& weights, const PatchProduct& product) {
      products_.correlate(product);
      pass_.kernels_.weights[*subfilter_.x.size].points_to_weights(weights);
    });
    if (is_last && pass_.reduce_partial_sums(task_, index, tile.first_weight * pass_.taps_, count)) {
      pass_.common_.show_to_canary(pass_.weights_of(task_, tile, 0), count, task_.canary);
      pass_.move_weights(task_, index);
    }
  }

 private:
  enum class Side { kSources, kGradients, kResults };

  template <typename T = float>
  T* section(WorkspaceSection which) const {
    return pass_.in_workspace<T>(task_, which);
  }

  int64_t channels(bool of_sources) const {
    return of_sources ? pass_.grid_.source_channels : pass_.grid_.result_channels;
  }

  void map_runs(int64_t band) {
    const PatchChoice& choice = pass_.choice_;
    const PatchAxis &height = choice.axes[0], &width = choice.axes[1];
    const AxisPart &y = subfilter_.y, &x = subfilter_.x;
    int64_t first[2], end[2];
    for (int axis = 1; axis >= 0; band /= pass_.bands_along(axis--)) {
      first[axis] = band % pass_.bands_along(axis) * choice.lengths[axis];
      end[axis] = std::min(first[axis] + choice.lengths[axis], choice.axes[axis].positions);
    }
    const int64_t most = (kBufferVectors / y.size->points() - x.size->taps + 1) / x.size->results;
    const int64_t first_sample = band * choice.samples;
    for (int64_t sample = first_sample; sample < std::min(first_sample + choice.samples, pass_.call_.batch); ++sample) {
      height.for_each_run(y, first[0], end[0], 1, [&](int64_t top, int32_t) {
        width.for_each_run(x, first[1], end[1], most, [&](int64_t left, int32_t count) {
          for (const bool of_sources : {true, false}) {
            const Span rows = height.span(y, top, 1, of_sources), columns = width.span(x, left, count, of_sources);
            const auto side = of_sources ? &AxisRow::source_size : &AxisRow::result_size;
            const int64_t pixel = (sample * (height.row.*side) + rows.start) * (width.row.*side) + columns.start;
            section<PatchRun>(of_sources ? kSourceRuns : kResultRuns)[runs_] = {pixel * channels(of_sources),
                                                                                (1u << rows.end) - (1u << rows.first),
                                                                                columns.first,
                                                                                columns.end,
                                                                                count,
                                                                                patches_};
          }
          ++runs_, patches_ += count;
        });
      });
    }
  }

  // Moves `vectors` vectors of channels between a tensor and the points.
  template <Side kSide, typename FirstChannel>
  void transform(int64_t vectors, FirstChannel first_channel, int64_t end_channel) const {
    constexpr bool kOfSources = kSide == Side::kSources;
    const AxisPart &y = subfilter_.y, &x = subfilter_.x;
    const auto& [height, width] = pass_.choice_.axes;
    const auto step = kOfSources ? &AxisRow::source_step : &AxisRow::result_step;
    const int64_t pixel = channels(kOfSources), column = y.size->points() * lanes_;
    const int64_t row = pixel * (kOfSources ? width.row.source_size : width.row.result_size);
    const PatchRun* runs = section<PatchRun>(kOfSources ? kSourceRuns : kResultRuns);
    float* all_points = section(kOfSources ? kSources : kResults);

    ColumnTransform columns{};
    columns.tensor =
        kSide == Side::kResults ? task_.result : const_cast<void*>(kOfSources ? task_.source : task_.operand);
    columns.row_step = height.row.*step * height.spacing * row;
    columns.column_step = width.row.*step * width.spacing * pixel;
    columns.buffer = section(kBuffer);
    columns.add = !y.is_first || !x.is_first;
    columns.epilogue = y.is_last && x.is_last ? &task_.epilogue : nullptr;
    const Transform::Rows buffer{columns.buffer, column, x.size->results * column};
    for (int64_t index = 0; index < runs_; ++index) {
      const PatchRun& run = columns.run = runs[index];
      columns.columns = run.patches * x.size->results + (kOfSources ? x.size->taps - 1 : 0);
      for (int64_t vector = 0; vector < vectors; ++vector) {
        const int64_t channel = columns.channel = first_channel(vector);
        columns.width = std::min(lanes_, end_channel - channel);
        columns.lead = vector + 1 < vectors ? first_channel(vector + 1) - channel
                       : index + 1 < runs_  ? runs[index + 1].offset - run.offset + first_channel(0) - channel
                                            : runs[0].offset - run.offset + lanes_;
        const Transform::Rows points{all_points + vector * pass_.vector_step_ + run.first_patch * lanes_,
                                     subfilter_.point_step, lanes_, x.size->points() * subfilter_.point_step};
        if constexpr (kSide == Side::kResults) {
          subfilter_.rows.points_to_results({points, buffer, run.patches, column, false}, task_.canary);
          subfilter_.columns.points_to_results(columns);
        } else if constexpr (kSide == Side::kGradients) {
          subfilter_.columns.results_to_points(columns);
          subfilter_.rows.results_to_points({buffer, points, run.patches, column, false});
        } else {
          subfilter_.columns.sources_to_points(columns);
          subfilter_.rows.sources_to_points({buffer, points, run.patches, column, false});
        }
      }
    }
  }

  template <Side kSide>
  void transform(const VectorTile& tile) const {
    transform<kSide>(
        pass_.tiling_->vectors_of(tile), [&](int64_t vector) { return tile.first_channel + vector * lanes_; },
        tile.first_channel + tile.channel_count);
  }

  // Calls visit(weights, product) for each row of points.
  template <typename Visit>
  void for_each_row(int32_t index, float* weights, Visit visit) const {
    const PatchTiling& tiling = *pass_.tiling_;
    const VectorTile& tile = tiling.tiles[index];
    const WinogradSize& y = *subfilter_.y.size;
    const int64_t length = tiling.weights_of(tile);
    const int32_t points = subfilter_.x.size->points(), vectors = tiling.vectors_of(tile);
    const int32_t first_half = tiling.is_folded() ? tiling.halves[2 * index].feeds / 2 : 0;
    WeightRow row{weights,
                  subfilter_.tap_offsets.data(),
                  pass_.kernels_.weights[y].factors,
                  y.taps,
                  section(kPoints),
                  length,
                  pass_.taps_ * lanes_,
                  in_odd_lines(length)};
    PatchProduct product{section(kSources),
                         pass_.feed_offsets_[index].data(),
                         row.points,
                         section(kResults),
                         tile.feeds,
                         vectors,
                         points,
                         patches_,
                         subfilter_.point_step,
                         pass_.vector_step_,
                         row.point_step,
                         first_half};
    for (int32_t done = 0; done < y.points(); ++done) {
      visit(row, product);
      row.row_factors += y.taps;
      product.sources += points * subfilter_.point_step;
      product.results += points * subfilter_.point_step;
    }
  }

  const Winograd2dPass& pass_;
  const Task& task_;
  const Subfilter& subfilter_;
  const PatchProducts& products_;
  const int64_t lanes_;
  int32_t runs_ = 0, patches_ = 0;
};

void Winograd2dPass::run_task(const Task& task) const {
  const TileGroup& group = choice_.grouping->groups[task.group];
  const int64_t first = part_start(band_count(), tasks_.splits, task.split);
  const int64_t end = part_start(band_count(), tasks_.splits, task.split + 1);
  for (int64_t band = first; band < end; ++band) {
    for (const Subfilter& subfilter : subfilters_) {
      const bool is_first = band == first && &subfilter == &subfilters_.front();
      const bool is_last = band == end - 1 && &subfilter == &subfilters_.back();
      const Step step(*this, task, subfilter, band);
      step.transform_sources(group);
      for (int32_t turn = 0; turn < group.tile_count; ++turn) {
        const int32_t index = group.first_tile + part_in_turn(task, turn, group.tile_count);
        call_.pass == BS_UPDAT ? step.correlate(index, is_first, is_last) : step.multiply(index);
      }
    }
  }
}

}  // namespace

std::shared_ptr<const Pass> make_winograd_2d_pass(const Request& request, std::shared_ptr<const PatchTiling> tiling,
                                                  PatchChoice choice) {
  return std::make_shared<const Winograd2dPass>(request, std::move(tiling), std::move(choice));
}

}  // namespace blocksparse::cpu
