// A cache of lines of 128 bytes in four sectors, which drops the line of a set that was used longest ago.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace shim {

constexpr int kSectorBytes = 32, kSectorsInLine = 4;

class SectorCache {
 public:
  struct Line {
    uint64_t number = 0;
    uint8_t held = 0, written = 0;  // a bit for each sector
    uint8_t writer = 0;             // the launch
  };

  explicit SectorCache(int64_t bytes) : sets_(std::max<int64_t>(bytes / kSectorBytes / kSectorsInLine / kWays, 1)) {}

  // A line that was not there holds no sector.
  Line& line_of(uint64_t sector) {
    const uint64_t number = sector / kSectorsInLine;
    Line* const set = sets_[number % sets_.size()].lines;
    Line* const found = std::find_if(set, set + kWays - 1, [&](const Line& line) { return line.number == number; });
    const Line line = found->number == number ? *found : Line{number};
    std::move_backward(set, found, found + 1);
    return *set = line;
  }

 private:
  static constexpr int kWays = 16;
  struct Set {
    Line lines[kWays];  // the latest first
  };

  std::vector<Set> sets_;
};

}  // namespace shim
