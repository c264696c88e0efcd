#include "cpu/int8/sweep.h"

#include "cpu/common/parallel.h"

namespace blocksparse::cpu::int8 {
namespace {

constexpr int64_t kLeastSharedWork = 4096;  // vectors of products. Less is done before a second thread has started
constexpr int32_t kMostLinesAhead = 20;

// The part of one row of results that lies in a tile.
struct Segment {
  int64_t sample, depth, row, column;
  int32_t place, count;
};

}  // namespace

Sweep::Sweep(const Schedule& schedule, const Kernels& kernels, const Axes& axes, int64_t batch, int32_t threads)
    : schedule_(schedule), kernels_(kernels), axes_(axes) {
  image_pixels_ = axes[0].output_size * axes[1].output_size * axes[2].output_size;
  pixels_ = checked_product("the number of results", {batch, image_pixels_});
  source_pixels_ = batch * axes[0].input_size * axes[1].input_size * axes[2].input_size;
  vectors_ = ceil_div(pixels_, kernels.lanes);
  tiles_ = ceil_div(vectors_, kTilePixels / kernels.lanes);
  const double steps =
      schedule.visits.back().first_weight + kQuad * double(schedule.visits.size()) * (schedule.taps + 2);
  threads = steps * vectors_ < kLeastSharedWork ? 1 : std::clamp(threads, 1, kMostThreads);
  // Threads get equal shares. Each split gathers its tile again, so the outputs are split only for want of tiles.
  if (tiles_ >= threads) tiles_ = std::min(round_up(tiles_, threads), vectors_);
  const bool is_even = tiles_ >= threads || threads % std::max<int64_t>(tiles_, 1) == 0;
  splits_ =
      std::clamp<int64_t>(is_even ? ceil_div(threads, std::max<int64_t>(tiles_, 1)) : threads, 1, schedule.out_quads);
  workers_ = std::clamp<int64_t>(tiles_ * splits_, 1, threads);
  most_segments_ = std::min<int64_t>(kTilePixels, kTilePixels / axes[2].output_size + 2);
  const int64_t slots = 1 + (schedule.has_partial_sums ? ceil_div(schedule.out_quads, splits_) : 0);
  workspace_ = {int64_t{schedule.chunk_quads} * schedule.taps * kernels.row_bytes,
                slots * kQuad * kTilePixels * int64_t{sizeof(int32_t)},
                3 * most_segments_ * schedule.taps * int64_t{sizeof(Run)}, schedule.taps * int64_t{sizeof(Gather)}};
}

std::string Sweep::describe() const {
  return join(schedule_.chunk_count(), " chunks of ", schedule_.chunk_quads * schedule_.taps, " rows; ", tiles_,
              " tiles in ", tiles_ * splits_, " tasks on ", workers_, " threads; ", scratch_bytes(),
              " bytes of scratch");
}

void Sweep::run(const uint32_t* source, uint32_t padding, Tile tile, void (*kernel)(const Tile&), void* scratch,
                const bs_threads& threads) const {
  char* start = static_cast<char*>(scratch) + (kCacheLine - reinterpret_cast<uintptr_t>(scratch) % kCacheLine);
  tile.taps = schedule_.taps, tile.plane_pixels = pixels_, tile.image_pixels = image_pixels_;
  run_tasks(workers_ > 1 ? &threads : nullptr, workers_, tiles_ * splits_, [&](int worker, int64_t task) {
    run_task(worker, task, source, padding, tile, kernel, start + worker * workspace_.bytes());
  });
}

void Sweep::list_runs(int64_t first_pixel, int32_t pixels, Run* runs, Gather* gathers) const {
  const auto& [depths, rows, columns] = axes_;
  Segment segments[kTilePixels];
  const int64_t first_row = first_pixel / columns.output_size, first_slice = first_row / rows.output_size;
  Segment next{first_slice / depths.output_size,
               first_slice % depths.output_size,
               first_row % rows.output_size,
               first_pixel % columns.output_size,
               0,
               0};
  int32_t count = 0;
  for (; next.place < pixels; next.place += next.count, next.column = 0) {
    next.count = std::min<int64_t>(columns.output_size - next.column, pixels - next.place);
    segments[count++] = next;
    if (++next.row < rows.output_size) continue;
    next.row = 0;
    if (++next.depth == depths.output_size) next.depth = 0, ++next.sample;
  }

  const auto source_of = [](const AxisGeometry& axis, int64_t result, int64_t tap) {
    return result * axis.stride + tap * axis.dilation - axis.pad_before;
  };
  for (int64_t tap_column = 0; tap_column < columns.filter_size; ++tap_column) {
    // The results whose source lies within the row.
    const int64_t shift = source_of(columns, 0, tap_column);
    const int64_t first_inside = shift < 0 ? ceil_div(-shift, columns.stride) : 0;
    const int64_t end_inside = ceil_div(columns.input_size - shift, columns.stride);
    for (int64_t tap_depth = 0, tap = tap_column; tap_depth < depths.filter_size; ++tap_depth) {
      for (int64_t tap_row = 0; tap_row < rows.filter_size; ++tap_row, tap += columns.filter_size) {
        Run *const first_run = runs + 3 * most_segments_ * tap, *const first_fill = first_run + most_segments_;
        Run *run = first_run, *fill = first_fill;
        int32_t covered = 0;
        for (const Segment* own = segments; own != segments + count; ++own) {
          const int64_t depth = source_of(depths, own->depth, tap_depth), row = source_of(rows, own->row, tap_row);
          const int64_t first = std::max(own->column, first_inside),
                        end = std::min(own->column + own->count, end_inside);
          if (depth < 0 || depth >= depths.input_size || row < 0 || row >= rows.input_size || first >= end) continue;
          const int64_t source_row = (own->sample * depths.input_size + depth) * rows.input_size + row;
          const Run found{source_row * columns.input_size + first * columns.stride + shift,
                          int32_t(own->place + first - own->column), int32_t(end - first)};
          if (found.place > covered) *fill++ = {0, covered, found.place - covered};
          covered = found.place + found.count;
          if (run != first_run && found.pixel - run[-1].pixel == (found.place - run[-1].place) * columns.stride) {
            run[-1].count = covered - run[-1].place;
          } else {
            *run++ = found;
          }
        }
        if (covered < pixels) *fill++ = {0, covered, pixels - covered};
        Gather& gather = gathers[tap];
        gather.runs = first_run, gather.runs_end = run, gather.fills = first_fill, gather.fills_end = fill;
      }
    }
  }
}

void Sweep::run_task(int worker, int64_t task, const uint32_t* source, uint32_t padding, Tile tile,
                     void (*kernel)(const Tile&), char* workspace) const {
  // Tiles differ by at most one vector, so that none is much shorter than the others.
  const int64_t number = task / splits_, split = task % splits_;
  const auto start_of = [&](int64_t own) { return part_start(vectors_, tiles_, own) * kernels_.lanes; };
  tile.first_pixel = start_of(number);
  tile.pixels = std::min(start_of(number + 1), pixels_) - tile.first_pixel;
  tile.first_quad = schedule_.out_quads * split / splits_;
  tile.end_quad = schedule_.out_quads * (split + 1) / splits_;
  // Each worker starts on its own share of the tasks, and takes those in order.
  const int64_t first_own = part_start(tiles_, workers_, worker), end_own = part_start(tiles_, workers_, worker + 1);
  if (splits_ == 1 && first_own <= number && number < end_own) {
    tile.follows_tile = number > first_own;
    if (number + 1 < end_own) tile.next_pixels = std::min(start_of(number + 2), pixels_) - start_of(number + 1);
  }
  char* rows = workspace_.find(workspace, kRows);
  tile.rows = rows, tile.sums = workspace_.find<int32_t>(workspace, kSums);
  Gather* gathers = workspace_.find<Gather>(workspace, kGathers);
  list_runs(tile.first_pixel, tile.pixels, workspace_.find<Run>(workspace, kRuns), gathers);

  // The next tile reads on from where this one's last tap ends.
  int64_t ahead = 0, lines_ahead = 0;
  if (const Gather& last = gathers[schedule_.taps - 1]; last.runs != last.runs_end && tile.next_pixels) {
    ahead = last.runs_end[-1].pixel + last.runs_end[-1].count * axes_[2].stride;
    lines_ahead = std::min<int64_t>(ceil_div(4 * (ahead - last.runs->pixel), kCacheLine), kMostLinesAhead);
  }

  for (int32_t chunk = 0; chunk < schedule_.chunk_count(); ++chunk) {
    const Visit* first = schedule_.visits.data() + schedule_.first_visits[chunk];
    const Visit* end = schedule_.visits.data() + schedule_.first_visits[chunk + 1];
    const auto is_before = [](const Visit& visit, int32_t quad) { return visit.quad < quad; };
    tile.visits = splits_ > 1 ? std::lower_bound(first, end, tile.first_quad, is_before) : first;
    tile.visits_end = splits_ > 1 ? std::lower_bound(first, end, tile.end_quad, is_before) : end;
    const int32_t visits = tile.visits_end - tile.visits;
    if (visits == 0) continue;

    const int32_t first_quad = schedule_.is_by_quad ? tile.visits->quad : chunk * schedule_.chunk_quads;
    const int32_t quads =
        schedule_.is_by_quad ? visits : std::min(schedule_.chunk_quads, schedule_.in_quads - first_quad);
    const uint32_t* planes = source + first_quad * source_pixels_;
    for (int32_t tap = 0; tap < schedule_.taps; ++tap) {
      Gather& job = gathers[tap];
      job.planes = planes, job.plane_pixels = source_pixels_;
      job.readable_pixels = (schedule_.in_quads - first_quad - quads + 1) * source_pixels_;
      job.quads = quads, job.stride = axes_[2].stride, job.padding = padding;
      job.rows = rows + tap * kernels_.row_bytes, job.quad_bytes = schedule_.taps * kernels_.row_bytes;
      kernels_.gather(job);
    }
    if (schedule_.shares_rows) kernels_.share_rows(rows, schedule_.taps, tile.pixels);
    tile.lookahead = {reinterpret_cast<const char*>(planes + std::min(ahead, source_pixels_)), 4 * source_pixels_,
                      lines_ahead ? quads : 0, int32_t(lines_ahead), int32_t(ceil_div(quads, visits))};
    kernel(tile);
  }
}

}  // namespace blocksparse::cpu::int8
