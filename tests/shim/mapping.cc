#include "shim/mapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <new>

#include "core/arithmetic.h"
#include "shim/asan.h"

namespace shim {
namespace {

const size_t kPage = sysconf(_SC_PAGESIZE);

}  // namespace

Mapping::Mapping(size_t bytes, size_t alignment) : size_(bytes), open_bytes_(blocksparse::round_up(bytes, kPage)) {
  void* pages = mmap(nullptr, open_bytes_ + 2 * kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  pages_ = static_cast<char*>(pages) + kPage;
  if (mprotect(pages_, open_bytes_, PROT_READ | PROT_WRITE) != 0) {
    munmap(pages, open_bytes_ + 2 * kPage);
    throw std::bad_alloc();
  }
  start_ = pages_ + (open_bytes_ - bytes) / alignment * alignment;
  if (!__asan_poison_memory_region) return;
  __asan_poison_memory_region(pages_, start_ - pages_);
  __asan_poison_memory_region(start_ + size_, pages_ + open_bytes_ - (start_ + size_));
}

Mapping::~Mapping() {
  if (__asan_unpoison_memory_region) {
    __asan_unpoison_memory_region(pages_, start_ - pages_);
    __asan_unpoison_memory_region(start_ + size_, pages_ + open_bytes_ - (start_ + size_));
  }
  munmap(pages_ - kPage, open_bytes_ + 2 * kPage);
}

void Mapping::fill_with_nan() const { std::memset(start_, 0xFF, size_); }

}  // namespace shim
