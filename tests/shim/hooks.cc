// What tests call to describe and observe the simulated GPU.
#include <map>

#include "core/error.h"
#include "shim/counting.h"
#include "shim/device.h"
#include "shim/graph.h"

namespace shim {
namespace {

int64_t& variable(const std::string& name) {
  static const std::map<std::string, int64_t*> variables{
      {"devices", &settings.devices},
      {"architecture", &settings.architecture},
      {"built_for", &settings.built_for},
      {"multiprocessors", &settings.multiprocessors},
      {"driver_version", &settings.driver_version},
      {"shared_bytes", &settings.shared_bytes},
      {"most_blocks_x", &settings.most_blocks_x},
      {"most_blocks_y", &settings.most_blocks_y},
      {"memory_pools", &settings.memory_pools},
      {"memory_bytes", &settings.memory_bytes},
      {"planted_microseconds", &settings.planted_microseconds},
      {"handicap_microseconds", &settings.handicap_microseconds},
      {"planted_clock", &counters.planted_clock},
      {"seed", &settings.seed},
      {"failing_call", &settings.failing_call},
      {"failing_code", &settings.failing_code},
      {"stream_waits", &counters.stream_waits},
      {"devices_with_contexts", &counters.devices_with_contexts},
      {"capturing", &settings.capturing},
      {"counting", &settings.counting},
      {"edge_blocks", &settings.edge_blocks},
      {"fault", &settings.fault},
      {"faulty_shape", &settings.faulty_shape},
      {"ruined_captures", &counters.ruined_captures},
      {"faulty_launches", &counters.faulty_launches},
      {"most_shared_bytes", &counters.most_shared_bytes},
      {"largest_shape", &counters.largest_shape},
      {"calls", &counters.calls},
      {"copies", &counters.copies},
      {"synchronizations", &counters.synchronizations},
      {"launches", &counters.launches},
      {"default_stream_uses", &counters.default_stream_uses},
      {"live_allocations", &counters.live_allocations},
      {"live_bytes", &counters.live_bytes},
      {"live_events", &counters.live_events},
  };
  blocksparse::require(variables.count(name), "the shim has no ", name);
  return *variables.at(name);
}

}  // namespace

extern "C" {

BS_API bs_status bs_shim_set(const char* name, int64_t value) {
  const std::lock_guard lock(device_mutex);
  return blocksparse::guarded([&] { variable(name) = value; });
}

// -1 for an unknown name.
BS_API int64_t bs_shim_get(const char* name) {
  const std::lock_guard lock(device_mutex);
  int64_t value = -1;
  blocksparse::guarded([&] { value = variable(name); });
  return value;
}

// It lasts until the next call.
BS_API const char* bs_shim_take_counts() {
  const std::lock_guard lock(device_mutex);
  static std::string json;
  return (json = take_counts()).c_str();
}

BS_API int bs_shim_bank_conflicts(const uintptr_t* addresses, int bytes) {
  return shared_cycles(addresses, bytes).in_conflict;
}

// Gives the first cudaError_t.
BS_API int bs_shim_replay_graph() {
  const std::lock_guard lock(device_mutex);
  int code = 0;
  for (const auto& node : std::vector(graph.nodes)) code = code ? code : node();
  return code;
}

BS_API void bs_shim_reset() {
  const std::lock_guard lock(device_mutex);
  graph.destroy();
  settings = {};
}
}

}  // namespace shim
