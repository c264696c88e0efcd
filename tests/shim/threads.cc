#include "shim/threads.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "core/error.h"
#include "shim/barriers.h"
#include "shim/counting.h"
#include "shim/device.h"
#include "shim/fiber.h"

namespace shim {
namespace {

struct Fault {
  const char* cause;
};

// Where a thread waits: at a collective, at a barrier, or at line 0 for the end of the kernel.
struct Stop {
  Collective collective;
  int line;
  bool operator!=(const Stop& other) const { return collective != other.collective || line != other.line; }
};

void thread_main();

struct Thread {
  Fiber fiber{thread_main};
  dim3 index;
  Stop stop;
  void* operands;
  std::vector<Copy> copies;
};

std::deque<Thread>& threads = *new std::deque<Thread>;  // kept between launches, and for launches during exit
Fiber scheduler;
const std::function<void()>* running_kernel;
const Mapping* shared;
std::mt19937_64 generator;
Thread* current;               // null while the scheduler runs
Thread* const* waiting_lanes;  // of the current warp, ending in null
const char* thread_fault;
bool turn_ends_soon, has_progressed, has_deadlock;
constexpr char kAbandoned[] = "";

void blocked(void* const (&)[kLanes]) {}

void switch_to_next_lane(Fiber& from) {
  current = *waiting_lanes++;
  if (current) threadIdx = current->index;
  from.switch_to(current ? current->fiber : scheduler);
}

void wait_at(Stop stop) {
  current->stop = stop;
  switch_to_next_lane(current->fiber);
}

void thread_main() {
  for (;;) {
    (*running_kernel)();
    if (!current->copies.empty()) fault("a thread ended without waiting for its copies");
    wait_at({nullptr, 0});
  }
}

// Runs a warp up to its next barrier or to the end of its turn, while the others stand still: the widest gap that a GPU
// could open.
Stop run_warp(int first, int count) {
  Thread *lanes[kLanes], *order[kLanes + 1];
  for (int lane = 0; lane < count; ++lane) lanes[lane] = &threads[first + lane];
  for (;;) {
    const uint64_t bits = generator();
    Thread** end = order;
    for (uint32_t turn = 0; turn < kLanes; ++turn) {
      const int lane = ((turn ^ bits) * (bits >> 8 | 1) + (bits >> 16)) % kLanes;  // a permutation, at little cost
      if (lane < count) *end++ = lanes[lane];
    }
    *end = nullptr;
    waiting_lanes = order;
    switch_to_next_lane(scheduler);
    if (thread_fault) fault(std::exchange(thread_fault, nullptr));

    if (settings.counting) count_recorded(first / kLanes);
    const Stop stop = lanes[0]->stop;
    void* operands[kLanes];
    for (int lane = 0; lane < count; ++lane) {
      if (lanes[lane]->stop != stop) fault("the lanes of a warp wait at different places");
      operands[lane] = lanes[lane]->operands;
    }
    if (!stop.collective) return stop;
    if (count < kLanes) fault("a collective needs a whole warp");
    if (stop.collective == blocked) return stop;
    stop.collective(operands);
    has_progressed = true;
    if (std::exchange(turn_ends_soon, false)) return stop;
  }
}

void run_block(int thread_count) {
  settings.counting ? start_counting_block() : shared->fill_with_nan();
  std::vector<int> firsts;
  for (int first = 0; first < thread_count; first += kLanes) firsts.push_back(first);
  start_block_of_barriers();
  has_deadlock = false;
  for (int barrier = -1; barrier != 0;) {  // its line
    barrier = -1;
    for (std::vector<int> running = firsts; !running.empty();) {
      std::shuffle(running.begin(), running.end(), generator);
      has_progressed = false;
      for (int first : std::exchange(running, {})) {
        const Stop own = run_warp(first, std::min(kLanes, thread_count - first));
        if (own.collective) {
          running.push_back(first);
          continue;
        }
        if (barrier >= 0 && own.line != barrier) fault("the warps of a block wait at different barriers");
        barrier = own.line, has_progressed = true;
      }
      if (!has_progressed && std::exchange(has_deadlock, true)) fault("the warps of a block wait for one another");
    }
  }
  finish_block_of_barriers();
}

dim3 unflatten(uint64_t number, dim3 size) {
  return dim3(number % size.x, number / size.x % size.y, number / size.x / size.y);
}

std::vector<uint64_t> shuffled_blocks(uint64_t count) {
  const uint64_t edge = settings.edge_blocks;
  std::vector<uint64_t> blocks(edge ? std::min(count, 2 * edge) : count);
  std::iota(blocks.begin(), blocks.end(), 0);
  for (size_t i = edge; i < blocks.size(); ++i) blocks[i] += count - blocks.size();
  if (!settings.counting) std::shuffle(blocks.begin(), blocks.end(), generator);
  return blocks;
}

}  // namespace

std::string run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& kernel) {
  const Mapping memory(shared_bytes, 16);
  const size_t thread_count = block.x * block.y * block.z;
  while (threads.size() < thread_count) threads.emplace_back();
  for (size_t number = 0; number < thread_count; ++number) threads[number].index = unflatten(number, block);
  gridDim = grid;
  blockDim = block;
  shared = &memory;
  running_kernel = &kernel;
  generator.seed(settings.seed);
  try {
    for (uint64_t number : shuffled_blocks(uint64_t{grid.x} * grid.y * grid.z)) {
      blockIdx = unflatten(number, grid);
      if (!is_planted(PlantedFault::kUnwritten)) run_block(thread_count);
    }
  } catch (const Fault& caught) {
    threads.clear();  // they are stuck within the kernel
    if (caught.cause == kAbandoned) return {};
    return blocksparse::join(caught.cause, ", in block (", blockIdx.x, ", ", blockIdx.y, ")");
  }
  return {};
}

void fault(const char* cause) {
  if (!current) throw Fault{cause};
  thread_fault = cause;
  std::exchange(current, nullptr)->fiber.switch_to(scheduler);
  __builtin_unreachable();
}

void abandon_launch() { fault(kAbandoned); }

bool is_planted(PlantedFault kind) {
  return running_fault == kind && blockIdx.x + 1 == gridDim.x && blockIdx.y + 1 == gridDim.y;
}

bool is_deadlocked() { return has_deadlock; }

void meet_block(int line) { wait_at({nullptr, line}); }

void meet_warp(Collective collective, void* operands, int line) {
  current->operands = operands;
  wait_at({collective, line});
}

void wait_for_other_warps(int line) { wait_at({blocked, line}); }

void end_turn_soon() { turn_ends_soon = has_progressed = true; }

char* shared_memory() { return shared->start(); }

void check_shared_chunk(const void* address) {
  if (!shared->holds(address, 16)) fault("an access lies outside shared memory");
  if (reinterpret_cast<uintptr_t>(address) % 16) fault("an access to shared memory is misaligned");
}

void start_copy(void* to, const void* bytes) {
  check_shared_chunk(to);
  Copy& copy = current->copies.emplace_back();
  copy.to = to;
  std::memcpy(copy.bytes, bytes, 16);
  std::memset(to, 0xFF, 16);
}

std::vector<Copy>& unfinished_copies() { return current->copies; }

void finish_copies(std::vector<Copy>& copies) {
  for (const Copy& copy : copies) std::memcpy(copy.to, copy.bytes, 16);
  copies.clear();
}

}  // namespace shim
