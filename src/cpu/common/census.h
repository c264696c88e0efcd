// Counts the special cases among tiles for `Pass::explain`, as in "9 wide tiles (2 unconnected, 1 with idle lanes)".
#pragma once

#include <map>
#include <string>

#include "core/error.h"

namespace blocksparse::cpu {

class Census {
 public:
  Census(int64_t total, const char* noun) : head_(join(total, " ", noun)) {}

  void count(const char* kind, bool applies) {
    if (applies) ++counts_[kind];
  }

  std::string text() const {
    std::string list;
    for (const auto& [kind, count] : counts_) list += join(list.empty() ? " (" : ", ", count, " ", kind);
    return list.empty() ? head_ : head_ + list + ")";
  }

 private:
  std::string head_;
  std::map<std::string, int64_t> counts_;
};

}  // namespace blocksparse::cpu
