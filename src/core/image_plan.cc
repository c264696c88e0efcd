// Validation of the image tables, in time and memory proportional to their size.
#include "core/arithmetic.h"
#include "core/plan.h"

namespace blocksparse {
namespace {

void check_magic(const std::string& name, Table<Magic> table, const std::vector<int64_t>& divisors) {
  require_intact(table.size == static_cast<int64_t>(divisors.size()), name.c_str(), " must have ", divisors.size(),
                 " rows, got ", table.size);
  for (int64_t row = 0; row < table.size; ++row) {
    const Magic exact = make_magic(divisors[row]);
    require_intact(std::memcmp(&table[row], &exact, sizeof exact) == 0, name.c_str(), " row ", row,
                   " does not divide by ", divisors[row]);
  }
}

void check_axes(const std::string& name, Table<AxisRow> axes) {
  require_intact(axes.size == 3, name.c_str(), "_axes must have 3 rows, got ", axes.size);
  int64_t results = 1, sources = 1, taps = 1, tile = axes[0].tile_samples;
  for (const AxisRow& axis : axes) {
    require_intact(axis.filter_size >= 1 && axis.result_step >= 1 && axis.result_step <= axis.result_size &&
                       axis.source_step >= 1 && axis.source_step <= axis.source_size &&
                       axis.tile_samples == axes[0].tile_samples,
                   name.c_str(), "_axes row ", &axis - axes.rows, " is out of range");
    require_range("damaged plan: an image's positions", results *= axis.result_size, 1, kMaxImagePositions);
    require_range("damaged plan: an image's positions", sources *= axis.source_size, 1, kMaxImagePositions);
    require_range("damaged plan: the filter's taps", taps *= axis.filter_size, 1, kMaxTaps);
    require_range("damaged plan: a tile's positions", tile *= axis.tile_length, 1, kTilePositions);
  }
}

void check_runs(const std::string& name, const ImageGrid& grid) {
  const Table<int32_t> phases = grid.phases;
  require_intact(phases.size == grid.first_phase(3) + 1 && phases[0] == 0 &&
                     phases[phases.size - 1] == grid.runs.size && std::is_sorted(phases.begin(), phases.end()),
                 name.c_str(), "_phases does not divide ", name.c_str(), "_lut among the phases");
  for (int index = 0; index < 3; ++index) {
    const AxisRow& axis = grid.axes[index];
    Coverage taps(name + "_lut's column of taps", axis.filter_size);
    for (int32_t phase = 0; phase < axis.result_step; ++phase) {
      for (const Run& run : grid.runs_of(index, phase)) {
        taps.claim(run.tap);
        const int64_t last = std::max<int64_t>(run.count, 1) - 1;
        require_intact(run.count >= 0 && run.first_result >= 0 && run.first_source >= 0 &&
                           run.first_result % axis.result_step == phase &&
                           run.first_result + last * axis.result_step < axis.result_size &&
                           run.first_source + last * axis.source_step < axis.source_size,
                       name.c_str(), "_lut row ", &run - grid.runs.rows, " leaves its phase or the image");
      }
    }
    taps.finish();
  }
}

ImageGrid read_grid(const Directory& directory, const std::string& name, int base) {
  const ImageGrid grid{
      directory.table<AxisRow>(name + "_axes", base + kAxes), directory.table<Run>(name + "_lut", base + kRuns),
      directory.table<int32_t>(name + "_phases", base + kPhases),
      directory.table<int32_t>(name + "_tiles", base + kTiles), directory.table<Magic>(name + "_magic", base + kMagic)};
  check_axes(name, grid.axes);
  check_runs(name, grid);

  std::vector<int64_t> divisors(kImageDivisors);
  int64_t tile_count = 1;
  for (int index = 0; index < 3; ++index) {
    const AxisRow& axis = grid.axes[index];
    divisors[kByTileLength + index] = axis.tile_length;
    divisors[kByResultStep + index] = axis.result_step;
    divisors[kByTileCount + index] = ceil_div(ceil_div(axis.result_size, axis.result_step), axis.tile_length);
    tile_count *= divisors[kByTileCount + index];
  }
  check_magic(name + "_magic", grid.magic, divisors);

  require_intact(grid.tiles.size == tile_count, name.c_str(), "_tiles must have ", tile_count, " rows, got ",
                 grid.tiles.size);
  Coverage tiles(name + "_tiles", tile_count);
  for (int32_t tile : grid.tiles) tiles.claim(tile);
  return grid;
}

}  // namespace

Magic make_magic(int64_t divisor) {
  const int shift = 31 + bit_length(divisor - 1);
  return {static_cast<int32_t>(divisor), static_cast<uint32_t>(ceil_div(int64_t{1} << shift, divisor)), shift};
}

ImagePlan::ImagePlan(std::string_view bytes)
    : store(bytes),
      magic_trs(store.directory().table<Magic>("magic_trs", kMagicTrs)),
      mpq(read_grid(store.directory(), "mpq", kMpqBase)),
      dhw(read_grid(store.directory(), "dhw", kDhwBase)) {
  for (int index = 0; index < 3; ++index) {
    const AxisRow &forward = mpq.axes[index], &backward = dhw.axes[index];
    require_intact(forward.result_size == backward.source_size && forward.source_size == backward.result_size &&
                       forward.filter_size == backward.filter_size && forward.result_step == 1 &&
                       backward.source_step == 1 && forward.source_step == backward.result_step,
                   "mpq_axes and dhw_axes disagree in row ", index);
  }
  const int64_t height = mpq.axes[1].filter_size, width = mpq.axes[2].filter_size;
  check_magic("magic_trs", magic_trs, {mpq.taps(), height * width, width});
}

}  // namespace blocksparse
