// Rough costs in cycles, behind the choices of algorithm and tiling. Only their proportions matter.
#pragma once

#include <unistd.h>

namespace blocksparse::cpu {

constexpr double kFma = 0.62;           // one vector by one weight
constexpr double kPackVector = 15;      // one vector of one channel, between tensor and plane
constexpr double kStreamVector = 4;     // one vector that is read or written in place
constexpr double kTransformVector = 6;  // one vector, to or from one of Winograd's points
constexpr double kMapSlot = 2;          // working out where a slot lies
constexpr double kPackWeight = 0.45;    // one weight, where vectors can move it
constexpr double kGatherWeight = 1.5;   // and where they cannot
constexpr double kWeightFetch = 0.35;   // one weight that has left the second-level cache
constexpr double kLaneSum = 6;          // summing the lanes of one weight's gradient
constexpr double kTileStart = 2;        // one tile's start and end, for each of its rows and vectors
constexpr double kTask = 1500;
constexpr double kWakeThread = 30000;

// Of the second-level cache, for what a task reads again and again.
constexpr double kCacheShare = 0.45;

inline double cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const long reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) return reported;
#endif
  return 1 << 20;
}

}  // namespace blocksparse::cpu
