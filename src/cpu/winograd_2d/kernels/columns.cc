// The transforms along the height, which are the ones that read and write the tensors.
#include "cpu/common/kernels/epilogue.h"
#include "cpu/common/kernels/winograd.h"
#include "cpu/winograd_2d/kernels.h"

namespace blocksparse::cpu {
namespace {

// Without masks, moving part of a vector takes a branch for each lane. That is kept out of the unrolled transforms, and
// so is compiled once for each dtype rather than for each row of each size.
#ifdef __AVX512F__
constexpr bool kHasMasks = true;
#else
constexpr bool kHasMasks = false;
#endif

// Some rows of one column of a run, from `at` on.
struct Column {
  template <typename Element>
  BS_INLINE Floats read(const Element* tensor, int row) const {
    return rows >> row & 1 ? load_first(tensor + at + row * step, width) : Floats{};
  }

  BS_INLINE Column only(int row) const { return {at + row * step, step, rows >> row, width}; }

  int64_t at, step;
  uint32_t rows;
  int width;
};

BS_INLINE Column column_of(const ColumnTransform& job, int64_t index, int width) {
  return {job.run.offset + job.channel + index * job.column_step, job.row_step, job.run.rows, width};
}

template <typename Element>
[[gnu::noinline]] void load_short_column(const ColumnTransform& job, int64_t index, Floats* rows, int count) {
  const Column column = column_of(job, index, job.width);
  for (int row = 0; row < count; ++row) rows[row] = column.read(static_cast<const Element*>(job.tensor), row);
}

template <typename Element, int kPoints, int kRows>
BS_INLINE void columns_to_points(const Matrix<kPoints, kRows>& matrix, const ColumnTransform& original) {
  const ColumnTransform job = original;
  const auto clear = [&](int64_t first, int64_t end) BS_INLINE_LAMBDA {
    for (float* to = job.buffer + first * kPoints * kFloats; first < end; ++first, to = opaque(to)) {
      BS_UNROLL for (int i = 0; i < kPoints; ++i, to += kFloats) store(to, Floats{});
    }
  };
  clear(0, job.run.first_column);
  clear(job.run.end_column, job.columns);
  const auto* tensor = static_cast<const Element*>(job.tensor);
  for (int64_t index = job.run.first_column; index < job.run.end_column; ++index) {
    Floats rows[kRows], points[kPoints];
    if (kHasMasks || __builtin_expect(job.width == kFloats, true)) {
      const Column column = column_of(job, index, kHasMasks ? job.width : kFloats);
      BS_UNROLL for (int i = 0; i < kRows; ++i) {
        prefetch<false>(tensor, column.at + i * column.step + job.lead);
        rows[i] = column.read(tensor, i);
      }
    } else {
      Floats copies[kRows];
      load_short_column<Element>(original, index, copies, kRows);
      BS_UNROLL for (int i = 0; i < kRows; ++i) rows[i] = copies[i];
    }
    to_points(matrix, rows, points);
    BS_UNROLL for (int i = 0; i < kPoints; ++i) store(job.buffer + (index * kPoints + i) * kFloats, points[i]);
  }
}

template <typename Element>
BS_INLINE Finisher<Element> finisher_of(const ColumnTransform& job) {
  return job.epilogue ? Finisher<Element>::along_channels(*job.epilogue, job.channel) : Finisher<Element>::none();
}

template <int kRows, typename Element>
BS_INLINE void store_column(const ColumnTransform& job, const Finisher<Element>& finisher, Column column,
                            Floats* sums) {
  auto* result = static_cast<Element*>(job.tensor);
  if (std::is_same_v<Element, float> && job.add) {  // a narrower type would have rounded the sums so far
    BS_UNROLL for (int i = 0; i < kRows; ++i) sums[i] += column.read(result, i);
  }
  finisher.template finish<kRows>(sums, [&](const Element* tensor, int i) BS_INLINE_LAMBDA {
    prefetch<false>(tensor, column.at + i * column.step + job.lead);
    return column.read(tensor, i);
  });
  BS_UNROLL for (int i = 0; i < kRows; ++i) {
    prefetch<true>(result, column.at + i * column.step + job.lead);
    if (column.rows >> i & 1) store_first(result + column.at + i * column.step, sums[i], column.width);
  }
}

template <typename Element>
[[gnu::noinline]] void store_short_column(const ColumnTransform& job, int64_t index, Floats* sums, int count) {
  const auto finisher = finisher_of<Element>(job);
  const Column column = column_of(job, index, job.width);
  for (int row = 0; row < count; ++row) store_column<1>(job, finisher, column.only(row), sums + row);
}

template <typename Element, typename F>
void sources_to_points(const ColumnTransform& job) {
  columns_to_points<Element>(F::kB, job);
}

template <typename Element, typename F>
void results_to_points(const ColumnTransform& job) {
  columns_to_points<Element>(F::kA, job);
}

template <typename Element, typename F>
void points_to_results(const ColumnTransform& original) {
  const ColumnTransform job = original;
  const auto finisher = finisher_of<Element>(job);
  for (int64_t index = job.run.first_column; index < job.run.end_column; ++index) {
    Floats points[F::kPoints], sums[F::kResults];
    BS_UNROLL for (int i = 0; i < F::kPoints; ++i) points[i] = load(job.buffer + (index * F::kPoints + i) * kFloats);
    from_points(F::kA, points, sums);
    if (kHasMasks || __builtin_expect(job.width == kFloats, true)) {
      store_column<F::kResults>(job, finisher, column_of(job, index, kHasMasks ? job.width : kFloats), sums);
    } else {
      Floats copies[F::kResults];
      BS_UNROLL for (int i = 0; i < F::kResults; ++i) copies[i] = sums[i];
      store_short_column<Element>(original, index, copies, F::kResults);
    }
  }
}

}  // namespace

template <>
const BySize<ColumnTransforms>& compiled<BySize<ColumnTransforms>, kThisIsa>(int32_t dtype) {
  return table_for(dtype, [](auto element) {
    using Element = decltype(element);
    return for_each_size([](auto size) {
      using F = decltype(size);
      if constexpr (std::is_same_v<Element, double>) {
        return ColumnTransforms{};
      } else {
        return ColumnTransforms{sources_to_points<Element, F>, results_to_points<Element, F>,
                                points_to_results<Element, F>};
      }
    });
  });
}

}  // namespace blocksparse::cpu
