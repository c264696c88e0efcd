// Rough costs in cycles, behind the choices of algorithm and tiling. Only their proportions matter.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cmath>

namespace blocksparse::cpu {

constexpr double kFma = 0.62;           // one vector by one weight
constexpr double kPackVector = 15;      // one vector of one channel, between tensor and plane
constexpr double kRunStart = 40;        // jumping to another stretch of a channels-first tensor
constexpr double kStreamVector = 4;     // one vector that is read or written in place
constexpr double kTransformVector = 6;  // one vector, to or from one of Winograd's points
constexpr double kPatchVector = 13;     // one vector of channels, between tensor and one point of a patch
constexpr double kPatchWeight = 3;      // one vector of weights, to or from one point of a patch
constexpr double kMapPixel = 2;         // working out where a pixel lies
constexpr double kPackWeight = 0.45;    // one weight, where vectors can move it
constexpr double kGatherWeight = 1.5;   // and where they cannot
constexpr double kWeightFetch = 0.35;   // one weight that has left the second-level cache
constexpr double kLaneSum = 6;          // summing the lanes of one weight's gradient
constexpr double kTileStart = 2;        // one tile's start and end, for each of its rows and vectors
constexpr double kTask = 1500;
constexpr double kWakeThread = 30000;

// Whatever decides the rounding is chosen for this many threads, so that results do not depend on their number.
constexpr int kNominalThreads = 4;

// Of the second-level cache, for what a task reads again and again.
constexpr double kCacheFraction = 0.45;

inline double cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const long reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) return reported;
#endif
  return 1 << 20;
}

struct Crew {
  int workers;
  double cycles;  // until the last task ends
};

// As many threads as are worth waking for some tasks.
inline Crew crew_for(double total_cycles, double tasks, double longest_task, int threads) {
  const double worth_waking = std::min<double>(threads, std::floor(total_cycles / kWakeThread));
  if (worth_waking <= 1) return {1, total_cycles};
  const double workers = std::max(std::min(worth_waking, tasks), 1.0);
  // Threads start at different times and run at different speeds, so the last task ends alone.
  const double rounds = std::ceil(tasks / workers) * total_cycles / tasks;
  return {int(workers), std::max(rounds, longest_task) + 0.3 * longest_task};
}

}  // namespace blocksparse::cpu
