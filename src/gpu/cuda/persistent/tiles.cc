#include "gpu/cuda/persistent/tiles.h"

#include <algorithm>
#include <map>

#include "core/arithmetic.h"

namespace blocksparse::cuda::persistent {
namespace {

constexpr int32_t kMostColumnGroups = 8, kMostPixels = 7000;
constexpr int32_t kLongestTile = 256;  // for Column::at
constexpr int kBankPixels = 8;         // after which the banks repeat

// The lengths that cut `size` into nearly equal parts, up to `most`.
std::vector<int32_t> even_lengths(int32_t size, int32_t most) {
  std::vector<int32_t> lengths;
  for (int32_t length = 1; length <= std::min(size, most); ++length) {
    if (ceil_div(size, ceil_div(size, length)) == length) lengths.push_back(length);
  }
  return lengths;
}

// Places the bit fields of Pixel::place. False if they, or a pixel's offset, do not fit.
bool place_fields(BoxedImage& image) {
  int32_t bits = 0;
  double farthest = 0;
  for (int axis = 0; axis < kAxes; ++axis) {
    image.field_shifts[axis] = bits;
    bits += 32 - __builtin_clz(image.spans[axis]);
    if (bits > 31) return false;
    image.spare_bits |= 1u << bits++;
    farthest = farthest * image.sizes[axis] + image.spans[axis] - 1;
  }
  return farthest <= INT32_MAX;
}

BoxedImage source_image(const Stencil& stencil, const Extent& box_lengths) {
  BoxedImage image{};
  for (int index = 0; index < kAxes; ++index) {
    const Stencil::Axis& axis = stencil.axes[index];
    const int32_t last_start = *std::max_element(axis.segment_starts.begin(), axis.segment_starts.end());
    image.sizes[index] = axis.source_size;
    image.steps[index] = axis.source_step;
    image.starts[index] = axis.segment_starts[0];
    image.spans[index] = last_start - axis.segment_starts[0] + (box_lengths[index] - 1) * axis.source_step + 1;
  }
  return image;
}

BoxedImage gradient_image(const Stencil& stencil, const Extent& lengths) {
  BoxedImage image{};
  for (int axis = 0; axis < kAxes; ++axis) {
    image.sizes[axis] = stencil.axes[axis].result_size;
    image.steps[axis] = 1;
    image.spans[axis] = lengths[axis];
  }
  return image;
}

BoxLayout empty_box(BoxedImage image, int32_t channels, int32_t pixels, int32_t pixel_bytes) {
  place_fields(image);
  image.pixel_count = round_up(pixels, kWarpSize);
  image.box_bytes = pixels * pixel_bytes;
  image.channels = channels;
  return {image, std::vector<Pixel>(image.pixel_count + kLoadingWarps * kWarpSize, {Pixel::kUnused, 0})};
}

Pixel pixel_from(const BoxedImage& image, const Extent& place) {
  Pixel pixel{0, 0};
  for (int axis = 0; axis < kAxes; ++axis) {
    pixel.offset = pixel.offset * image.sizes[axis] + place[axis];
    pixel.place |= uint32_t(place[axis]) << image.field_shifts[axis];
  }
  return pixel;
}

}  // namespace

Tile::Tile(const Stencil& stencil, int32_t row_count, const Extent& tile_lengths)
    : rows(row_count), column_groups(ceil_div(volume_of(tile_lengths) / rows, kWarpColumns)), lengths(tile_lengths) {
  for (int index = 0; index < kAxes; ++index) {
    const Stencil::Axis& axis = stencil.axes[index];
    const double tiles = ceil_div(axis.positions, lengths[index]), segments = axis.segment_starts.size();
    box_lengths_[index] = lengths[index] + axis.reach;
    count *= tiles;
    copied_pixels *= box_lengths_[index] * segments;
    read_sources *= (double(axis.source_size) / axis.source_step + (tiles - 1) * axis.reach) * segments / tiles;
    real_results *= axis.result_size / tiles;
  }
}

std::vector<Tile> Tile::promising(const Stencil& stencil, int32_t rows) {
  constexpr int32_t kMostColumns = kMostColumnGroups * kWarpColumns;
  constexpr size_t kKept = 2, kMostTried = 24;
  const int64_t band = int64_t{rows} * stencil.row_spacing;
  std::vector<int32_t> options[kAxes];
  Extent counts;
  for (int axis = 0; axis < kAxes; ++axis) {
    const int64_t unit = axis == stencil.row_axis ? band : 1;
    options[axis] = even_lengths(ceil_div(stencil.axes[axis].positions, unit),
                                 std::min<int64_t>(axis == 3 ? kMostColumns : 16, kLongestTile / unit));
    for (int32_t& length : options[axis]) length *= unit;
    counts[axis] = options[axis].size();
  }

  std::map<int32_t, std::vector<Tile>> by_groups;
  for_each_place(counts, [&](const Extent& at) {
    const Extent lengths{options[0][at[0]], options[1][at[1]], options[2][at[2]], options[3][at[3]]};
    if (volume_of(lengths) > kMostColumns * rows) return;
    const Tile tile(stencil, rows, lengths);
    if (tile.copied_pixels <= kMostPixels) by_groups[tile.column_groups].push_back(tile);
  });

  // Idle lanes cost products, and a halo costs copies.
  const auto waste = [](const Tile& tile) { return tile.count * (2 * tile.result_pixels() + tile.copied_pixels); };
  std::vector<Tile> best;
  for (auto& [groups, tiles] : by_groups) {
    std::stable_sort(tiles.begin(), tiles.end(), [&](const Tile& a, const Tile& b) { return waste(a) < waste(b); });
    const size_t end = best.size() + kKept;
    for (size_t index = 0; index < std::min(tiles.size(), kMostTried) && best.size() < end; ++index) {
      if (tiles[index].lay_out(stencil)) best.push_back(tiles[index]);
    }
  }
  return best;
}

// Of each column.
std::vector<Extent> Tile::first_rows(const Stencil& stencil) const {
  std::vector<Extent> places;
  Extent extent = lengths;
  extent[stencil.row_axis] /= rows;
  for_each_place(extent, [&](Extent at) {
    int32_t& row = at[stencil.row_axis];
    row += row / stencil.row_spacing * stencil.row_spacing * (rows - 1);
    places.push_back(at);
  });
  return places;
}

// A box is [row][segment][the other axes]. Looks for the least padding that spreads the columns evenly over the banks.
bool Tile::lay_out(const Stencil& stencil) {
  BoxedImage sources = source_image(stencil, box_lengths_), gradients = gradient_image(stencil, lengths);
  if (!place_fields(sources) || !place_fields(gradients)) return false;

  const std::vector<Extent> places = first_rows(stencil);
  const auto is_even = [&] {
    int32_t in_bank[kBankPixels] = {};
    return std::all_of(places.begin(), places.end(),
                       [&](const Extent& at) { return ++in_bank[pixel_at(at) % kBankPixels] <= 2 * column_groups; });
  };
  const int row_axis = stencil.row_axis, inner_axis = row_axis == 2 ? 3 : 2;
  const auto paddings = [&](int axis) { return lengths[axis] > 1 ? kBankPixels : 1; };
  Tile best = *this;
  for_each_place({paddings(0), paddings(1), kBankPixels, 1}, [&](const Extent& padding) {
    pitches_[inner_axis] = 1;
    pitches_[1] = box_lengths_[inner_axis] + padding[1];
    pitches_[0] = (box_lengths_[1] - 1) * pitches_[1] + box_lengths_[inner_axis] + padding[0];
    segment_pitch_ = box_lengths_[0] * pitches_[0] - padding[0];
    pitches_[row_axis] = stencil.segments.size() * segment_pitch_ + padding[2];
    source_pixels = round_up(box_lengths_[row_axis] * pitches_[row_axis], kBankPixels);
    const bool is_smaller = source_pixels < (best.source_pixels ? best.source_pixels : kMostPixels);
    if (is_smaller && row_pixels(stencil) % kBankPixels == 0 && is_even()) best = *this;
  });
  *this = best;
  return source_pixels > 0;
}

std::vector<Column> Tile::columns(const Stencil& stencil) const {
  std::vector<Column> real;
  for (const Extent& at : first_rows(stencil)) {
    real.push_back({uint16_t(pixel_at(at)), true, {uint8_t(at[0]), uint8_t(at[1]), uint8_t(at[2]), uint8_t(at[3])}});
  }
  std::stable_sort(real.begin(), real.end(),
                   [](auto a, auto b) { return a.source_pixel % kBankPixels < b.source_pixel % kBankPixels; });

  // Dealt like cards, so that columns in the same banks go to different eights. A spare lane repeats its eight's first.
  const size_t eights = 2 * column_groups;
  std::vector<Column> dealt(8 * eights);
  for (size_t card = 0; card < dealt.size(); ++card) {
    dealt[card % eights * 8 + card / eights] =
        card < real.size() ? real[card] : Column{real[card % eights % real.size()].source_pixel, false, {}};
  }
  return dealt;
}

Tiles Tile::tiles(const Stencil& stencil) const {
  Tiles all{int32_t(count), {}, {}};
  for (int axis = 0; axis < kAxes; ++axis) {
    all.by_count[axis] = make_magic(ceil_div(stencil.axes[axis].positions, lengths[axis]));
    all.lengths[axis] = lengths[axis];
  }
  return all;
}

BoxLayout Tile::source_box(const Stencil& stencil, int32_t channels, int32_t pixel_bytes) const {
  BoxLayout box = empty_box(source_image(stencil, box_lengths_), channels, source_pixels, pixel_bytes);
  for (size_t segment = 0; segment < stencil.segments.size(); ++segment) {
    for_each_place(box_lengths_, [&](const Extent& at) {
      Extent place;
      for (int axis = 0; axis < kAxes; ++axis) {
        place[axis] = stencil.segments[segment][axis] - box.image.starts[axis] + at[axis] * box.image.steps[axis];
      }
      box.pixels[segment * segment_pitch_ + pixel_at(at)] = pixel_from(box.image, place);
    });
  }
  return box;
}

BoxLayout Tile::gradient_box(const Stencil& stencil, int32_t channels, int32_t pixel_bytes) const {
  BoxLayout box = empty_box(gradient_image(stencil, lengths), channels, result_pixels(), pixel_bytes);
  const std::vector<Column> dealt = columns(stencil);
  for (int32_t pixel = 0; pixel < result_pixels(); ++pixel) {
    const Column& column = dealt[pixel % dealt.size()];
    Extent place{column.at[0], column.at[1], column.at[2], column.at[3]};
    place[stencil.row_axis] += pixel / dealt.size() * stencil.row_spacing;
    box.pixels[pixel] = column.is_real ? pixel_from(box.image, place) : Pixel{Pixel::kZeros, 0};
  }
  return box;
}

std::string Tile::explain() const {
  return join("tiles of ", lengths[0], "x", lengths[1], "x", lengths[2], "x", lengths[3], " in ", rows, " rows");
}

}  // namespace blocksparse::cuda::persistent
