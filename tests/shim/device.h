// The simulated GPU, as the hooks describe and observe it.
#pragma once

#include <cstdint>
#include <mutex>

namespace shim {

// As in tests/cuda/shim.py. Those that a kernel makes are in the last block of its grid.
enum class PlantedFault { kNone, kWrongValues, kUnwritten, kNoLaunch, kLostArrival, kWriteOutside, kLostContext };

// An H100 unless a test says otherwise.
struct Settings {
  int64_t devices = 1;
  int64_t architecture = 90;
  int64_t built_for = 75;  // the oldest architecture that the kernels load on
  int64_t driver_version = 13000;
  int64_t multiprocessors = 132;
  int64_t shared_bytes = 227 << 10;
  int64_t most_blocks_x = INT32_MAX, most_blocks_y = 65535;
  int64_t memory_pools = 1;
  int64_t memory_bytes = int64_t{80} << 30;
  // If not zero, events read `planted_clock`, which a launch advances by 1 to 16 times this, by its shape and the seed.
  int64_t planted_microseconds = 0;
  int64_t handicap_microseconds = 0;  // more for a launch with shared memory, as of our kernels but not of their copies
  int64_t seed = 0;
  int64_t failing_call = 0;  // counts down with each runtime call, and the one that takes it to zero fails
  int64_t failing_code = 0;  // the cudaError_t of that call, if not the usual one
  int64_t capturing = 0;     // whether the callers' streams are being captured into the graph. Their work still runs
  int64_t counting = 0;      // see counting.h
  int64_t edge_blocks = 0;   // if not zero, a launch runs only this many of its first blocks and of its last
  int64_t fault = 0, faulty_shape = 0;  // a PlantedFault, for the launches of this shape
  int64_t has_lost_context = 0;
};

struct Counters {
  int64_t calls = 0, copies = 0, synchronizations = 0, launches = 0;
  int64_t default_stream_uses = 0, stream_waits = 0;
  int64_t devices_with_contexts = 0;  // a bit for each
  int64_t planted_clock = 0;          // in microseconds
  int64_t live_allocations = 0, live_events = 0, live_bytes = 0;
  int64_t ruined_captures = 0, faulty_launches = 0;
  int64_t most_shared_bytes = 0, largest_shape = 0;  // of a launch so far, and the shape of that launch
};

inline Settings settings;
inline Counters counters;
inline PlantedFault running_fault;
inline std::recursive_mutex device_mutex;  // held by every runtime call, so one kernel runs at a time

}  // namespace shim
