#include "shim/counting.h"

#include <dlfcn.h>

#include <array>
#include <map>
#include <optional>
#include <sstream>
#include <utility>

#include "shim/cache.h"
#include "shim/device.h"

namespace shim {
namespace {

constexpr int kSchedulers = 4, kBanks = 32, kResidentThreads = 2048;
constexpr int64_t kFirstLevelBytes = 256 << 10;  // shared memory included
constexpr int64_t kSecondLevelBytes = 25 << 20;  // of 50 MB, whose two halves may each hold a copy of a line

struct Instruction {
  Access access;
  int bytes;
  uintptr_t addresses[kLanes];
};

// What a warp issues from one count_round to the next: products, copies, stores and loads.
using Round = std::array<int32_t, 4>;

struct Multiprocessor {
  int64_t wavefronts = 0;  // cycles of shared memory and the first-level cache
  int64_t sectors = 0;     // to and from the second-level cache
  int64_t warps = 0;
  std::map<Round, int64_t> rounds[kSchedulers];
};

struct Launch {
  uintptr_t kernel;  // its place in the library
  std::vector<Multiprocessor> multiprocessors;
  int64_t bank_conflicts = 0, memory_sectors = 0;
};

struct Request {
  uint64_t sector : 56;
  Access access : 8;
};

struct Block {
  std::vector<Request> requests;  // of the second-level cache
};

std::vector<Instruction> recorded;
size_t recorded_by[kLanes];

std::vector<Launch> launches;
std::optional<SectorCache> first_level, second_level;
std::vector<Block> blocks;
std::vector<Round> open_rounds;  // of each warp of the running block
int64_t resident_blocks, first_level_bytes;

Multiprocessor& own_multiprocessor() {
  return launches.back().multiprocessors[(blocks.size() - 1) % settings.multiprocessors];
}

void close_round(int warp) {
  Multiprocessor& own = own_multiprocessor();
  const Round round = std::exchange(open_rounds[warp], {});
  if (round != Round{}) ++own.rounds[(own.warps + warp) % kSchedulers][round];
}

void finish_block() {
  for (size_t warp = 0; warp < open_rounds.size(); ++warp) close_round(warp);
  own_multiprocessor().warps += open_rounds.size();
}

void count_shared(const Instruction& instruction) {
  const SharedCycles cycles = shared_cycles(instruction.addresses, instruction.bytes);
  own_multiprocessor().wavefronts += cycles.all;
  launches.back().bank_conflicts += cycles.in_conflict;
}

// Only plain loads are served by the first-level cache.
void count_global(const Instruction& instruction) {
  uint64_t sectors[kLanes], *end = sectors;
  for (const uintptr_t address : instruction.addresses) {
    if (address && std::find(sectors, end, address / kSectorBytes) == end) *end++ = address / kSectorBytes;
  }
  Multiprocessor& own = own_multiprocessor();
  if (instruction.access != Access::kCopySource) own.wavefronts += (end - sectors + 3) / kSectorsInLine;
  for (const uint64_t* sector = sectors; sector < end; ++sector) {
    if (instruction.access == Access::kLoad) {
      uint8_t& held = first_level->line_of(*sector).held;
      const uint8_t bit = 1 << *sector % kSectorsInLine;
      if (std::exchange(held, held | bit) & bit) continue;
    }
    ++own.sectors;
    blocks.back().requests.push_back({*sector, instruction.access});
  }
}

// A written sector counts as going to memory, unless it is scratch: one that is read again while the cache has it.
void ask_second_level(const Request& request) {
  SectorCache::Line& line = second_level->line_of(request.sector);
  const uint8_t bit = 1 << request.sector % kSectorsInLine;
  int64_t& moved = launches.back().memory_sectors;
  if (request.access == Access::kStore) {
    moved += !(line.written & bit);
    line.held |= bit, line.written |= bit, line.writer = launches.size() - 1;
  } else if (line.written & bit) {
    --launches[line.writer].memory_sectors;
    line.written &= ~bit;
  } else if (!(line.held & bit)) {
    const uint8_t fetched = request.access == Access::kCopySource ? ~line.held & 0xF : bit;  // copies ask for the line
    moved += __builtin_popcount(fetched);
    line.held |= fetched;
  }
}

void write_json(std::ostream& json, const Multiprocessor& own) {
  json << "{\"wavefronts\":" << own.wavefronts << ",\"sectors\":" << own.sectors << ",\"schedulers\":[";
  for (const auto& rounds : own.rounds) {
    json << (&rounds == own.rounds ? "[" : ",[");
    const char* separator = "";
    for (const auto& [round, times] : rounds) {
      json << std::exchange(separator, ",") << '[';
      for (const int32_t count : round) json << count << ',';
      json << times << ']';
    }
    json << ']';
  }
  json << "]}";
}

}  // namespace

// Lanes that fill 128 bytes go together, and take a cycle for each word that they want of their busiest bank.
SharedCycles shared_cycles(const uintptr_t* addresses, int bytes) {
  const int together = std::min(4 * kBanks / bytes, kLanes), width = std::max(bytes, 4);
  SharedCycles total{};
  for (const uintptr_t* first = addresses; first < addresses + kLanes; first += together) {
    int in_bank[kBanks] = {}, cycles = 0;
    for (const uintptr_t* own = first; own < first + together; ++own) {
      const auto is_same = [&](uintptr_t other) { return (other ^ *own) < uintptr_t(width); };
      if (*own && std::none_of(first, own, is_same)) cycles = std::max(cycles, ++in_bank[(*own & -width) / 4 % kBanks]);
    }
    total.all += cycles, total.in_conflict += std::max(cycles - 1, 0);
  }
  return total;
}

void record(Access access, int bytes, const void* address) {
  const int lane = threadIdx.x % kLanes;
  const size_t index = recorded_by[lane]++;
  if (index == recorded.size()) recorded.push_back({access, bytes, {}});
  if (recorded[index].access != access) fault("the lanes of a warp make different accesses");
  recorded[index].addresses[lane] = reinterpret_cast<uintptr_t>(address);
}

void start_round(int line) {
  record(Access::kRound);
  meet_warp([](void* const(&)[kLanes]) { end_turn_soon(); }, nullptr, line);
}

void start_counting_launch(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes) {
  Dl_info library;
  dladdr(kernel, &library);
  launches.push_back({uintptr_t(kernel) - uintptr_t(library.dli_fbase), {}});
  launches.back().multiprocessors.resize(settings.multiprocessors);
  if (!second_level) second_level.emplace(kSecondLevelBytes);
  // Each block starts with an empty first-level cache, and has only its share of it.
  const int64_t taken = shared_bytes + 1024;
  const int64_t together = std::min<int64_t>({(int64_t{grid.x} * grid.y - 1) / settings.multiprocessors + 1,
                                              kResidentThreads / block.x, (settings.shared_bytes + 1024) / taken});
  resident_blocks = together * settings.multiprocessors;
  first_level_bytes = kFirstLevelBytes / together - taken;
  open_rounds.assign((block.x - 1) / kLanes + 1, {});
  blocks.clear();
}

void start_counting_block() {
  if (!blocks.empty()) finish_block();
  blocks.emplace_back();
  first_level.emplace(first_level_bytes);
}

void count_recorded(int warp) {
  const std::vector<Instruction> instructions = recorded;
  recorded.clear();
  const auto has_all = [&](size_t count) { return count == instructions.size(); };
  const bool is_uniform = std::all_of(recorded_by, recorded_by + kLanes, has_all);
  std::fill_n(recorded_by, kLanes, 0);
  if (!is_uniform) fault("the lanes of a warp make different accesses");
  auto& [products, copies, stores, loads] = open_rounds[warp];
  for (const Instruction& instruction : instructions) {
    switch (instruction.access) {
      case Access::kRound:
        close_round(warp);
        break;
      case Access::kProduct:
        ++products;
        break;
      case Access::kShuffle:
        ++own_multiprocessor().wavefronts;
        break;
      case Access::kSharedLoad:
      case Access::kCopyTarget:
        count_shared(instruction);
        break;
      case Access::kCopySource:
      case Access::kStore:
      case Access::kLoad:
        ++(instruction.access == Access::kLoad ? loads : instruction.access == Access::kStore ? stores : copies);
        count_global(instruction);
    }
  }
}

// The blocks that run at once take turns, each at the pace that ends them together.
void finish_counting_launch() {
  finish_block();
  constexpr size_t kTurns = 1024;
  for (size_t first = 0; first < blocks.size(); first += resident_blocks) {
    for (size_t turn = 0; turn < kTurns; ++turn) {
      for (size_t block = first; block < std::min<size_t>(first + resident_blocks, blocks.size()); ++block) {
        const std::vector<Request>& own = blocks[block].requests;
        std::for_each(own.begin() + own.size() * turn / kTurns, own.begin() + own.size() * (turn + 1) / kTurns,
                      ask_second_level);
      }
    }
  }
  blocks.clear();
}

std::string take_counts() {
  std::ostringstream json;
  json << '[';
  for (const Launch& launch : launches) {
    json << (&launch == launches.data() ? "" : ",") << "{\"kernel\":" << launch.kernel
         << ",\"bank_conflicts\":" << launch.bank_conflicts << ",\"memory_sectors\":" << launch.memory_sectors
         << ",\"multiprocessors\":[";
    for (const Multiprocessor& own : launch.multiprocessors) {
      write_json(json << (&own == launch.multiprocessors.data() ? "" : ","), own);
    }
    json << "]}";
  }
  launches.clear();
  second_level.reset();
  return json.str() + ']';
}

}  // namespace shim
