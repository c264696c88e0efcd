// Cutting things into parts: work into tasks, and scratch into sections.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <vector>

#include "core/arithmetic.h"

namespace blocksparse::cpu {

constexpr int64_t kCacheLine = 64;
constexpr int64_t kLineFloats = kCacheLine / sizeof(float);

// Where part `index` starts when `count` things are cut into `parts` nearly equal ones.
inline int64_t part_start(int64_t count, int64_t parts, int64_t index) {
  return count / parts * index + std::min(index, count % parts);
}

// The lengths that cut `size` into 1, 2, 3, 4, 6, 8, 12... nearly equal parts.
inline std::vector<int64_t> part_lengths(int64_t size, int64_t shortest, int64_t longest) {
  std::vector<int64_t> lengths;
  for (int64_t parts = 1;; parts += std::max<int64_t>((int64_t{1} << bit_length(parts)) / 4, 1)) {
    const int64_t length = ceil_div(size, parts);
    if (length <= longest && (lengths.empty() || length < lengths.back())) lengths.push_back(length);
    if (length <= shortest) return lengths;
  }
}

// Memory that is cut into sections of whole cache lines.
class Sections {
 public:
  Sections(std::initializer_list<int64_t> sizes = {}) {
    for (int64_t size : sizes) starts_.push_back(bytes() + round_up(size, kCacheLine));
  }

  template <typename T = char>
  T* find(char* memory, int section) const {
    return reinterpret_cast<T*>(memory + starts_[section]);
  }
  int64_t bytes() const { return starts_.back(); }

 private:
  std::vector<int64_t> starts_{0};
};

}  // namespace blocksparse::cpu
