// Memory between two unmapped pages, as close to the second as its alignment allows. Pages cost nothing until touched.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shim {

class Mapping {
 public:
  Mapping(size_t bytes, size_t alignment);  // throws std::bad_alloc
  Mapping(const Mapping&) = delete;
  ~Mapping();

  char* start() const { return start_; }
  size_t size() const { return size_; }
  bool holds(const void* first, size_t bytes) const {
    const size_t offset = reinterpret_cast<uintptr_t>(first) - reinterpret_cast<uintptr_t>(start_);
    return offset <= size_ && bytes <= size_ - offset;
  }
  void fill_with_nan() const;  // in every format

 private:
  char *pages_, *start_;
  size_t size_, open_bytes_;
};

}  // namespace shim
