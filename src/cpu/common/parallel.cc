#include "cpu/common/parallel.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "core/error.h"
#include "cpu/common/parts.h"

namespace blocksparse::cpu {
namespace {

// Waking from a sleep costs about as much as a small task, and the last tasks usually end close together.
constexpr std::chrono::microseconds kSpinTime{300};
// A network's next layer comes sooner than this. It is about what a wake-up takes, so other work that the pool gets
// meanwhile starts hardly later than it would on a sleeping thread.
constexpr std::chrono::microseconds kLingerTime{60};

template <typename Condition>
bool spin_until(Condition holds, std::chrono::microseconds longest) {
  const auto deadline = std::chrono::steady_clock::now() + longest;
  while (!holds() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
  return holds();
}

// A worker's own run of tasks. It takes them from the front, and the others, once idle, from the back.
struct alignas(64) Share {
  // -1 if there is none left.
  int64_t take(bool from_front) {
    const std::lock_guard<std::mutex> lock(mutex);
    return first == end ? -1 : from_front ? first++ : --end;
  }

  std::mutex mutex;
  int64_t first, end;
};

// Outlives the call for the sake of helpers that start late. They find no task, so they never touch `body`.
struct Team {
  Team(int workers, int64_t count, const std::function<void(int, int64_t)>& function)
      : tasks(count), body(function), shares(workers) {
    for (int worker = 0; worker < workers; ++worker) {
      shares[worker].first = part_start(count, workers, worker);
      shares[worker].end = part_start(count, workers, worker + 1);
    }
  }

  // False if the team had no place left for this thread.
  bool work() {
    const int worker =
        std::this_thread::get_id() == caller && !std::exchange(has_caller_begun, true) ? 0 : next_worker++;
    int64_t done = 0;  // counted apart, since a shared counter would move between the cores with every task
    for (size_t turn = 0; turn < shares.size() && size_t(worker) < shares.size(); ++turn) {
      for (int64_t task; (task = shares[(worker + turn) % shares.size()].take(turn == 0)) >= 0; ++done) {
        body(worker, task);
      }
    }
    if (done > 0 && (finished += done) == tasks) {
      const std::lock_guard<std::mutex> lock(mutex);
      all_finished.notify_one();
    }
    return size_t(worker) < shares.size();
  }

  // A helper with nothing left to do waits a little for the caller's next team. Null if none came.
  std::shared_ptr<Team> linger() {
    if (lingering++ < 0) return nullptr;
    const auto is_handed_over = [&] { return lingering < 0; };
    spin_until([&] { return finished == tasks; }, kSpinTime);
    spin_until(is_handed_over, kLingerTime);
    return lingering-- < 0 ? successor.lock() : nullptr;
  }

  // Returns how many helpers go over.
  int hand_over_to(const std::shared_ptr<Team>& next) {
    successor = next;
    return lingering.exchange(kHandedOver);
  }

  void wait() {
    spin_until([&] { return finished == tasks; }, kSpinTime);
    std::unique_lock<std::mutex> lock(mutex);
    all_finished.wait(lock, [&] { return finished == tasks; });
  }

  const int64_t tasks;
  const std::function<void(int, int64_t)>& body;
  std::vector<Share> shares;
  const std::thread::id caller = std::this_thread::get_id();
  bool has_caller_begun = false;
  std::atomic<int> next_worker{1};
  std::atomic<int64_t> finished{0};
  std::mutex mutex;
  std::condition_variable all_finished;

  static constexpr int kHandedOver = -(1 << 30);  // stays negative as helpers come and go
  std::atomic<int> lingering{0};
  std::weak_ptr<Team> successor;
};

void help(void* argument) {
  const std::unique_ptr<std::shared_ptr<Team>> reference(static_cast<std::shared_ptr<Team>*>(argument));
  std::shared_ptr<Team>& team = *reference;
  while (team && team->work() && std::this_thread::get_id() != team->caller) team = team->linger();
}

}  // namespace

void check_threads(const bs_threads& threads) {
  require(threads.count <= 1 || threads.submit || threads.fork_join, "threads has no submit function");
}

int workers_for_bytes(const bs_threads& threads, int64_t bytes) {
  constexpr int64_t kLeastBytes = 64 << 10;
  return std::clamp<int64_t>(bytes / kLeastBytes, 1, std::clamp(threads.count, 1, kMostThreads));
}

void run_tasks(const bs_threads* threads, int workers, int64_t tasks, const std::function<void(int, int64_t)>& body) {
  const auto team = std::make_shared<Team>(workers, tasks, body);
  // Always on the whole pool, since OpenMP ends the threads that a smaller team leaves out.
  const auto join = [](void* own) { static_cast<Team*>(own)->work(); };
  if (workers > 1 && threads->fork_join) return threads->fork_join(join, team.get(), threads->count, 0);
  int present = 1;
  if (workers > 1) {
    thread_local std::pair<std::shared_ptr<Team>, const void*> last;
    const auto [last_team, last_pool] = std::exchange(last, {team, threads->pool});
    if (last_team && last_pool == threads->pool) present += last_team->hand_over_to(team);
  }
  for (; present < workers; ++present) {
    auto* reference = new (std::nothrow) std::shared_ptr<Team>(team);
    if (reference) threads->submit(threads->pool, help, reference);
  }
  team->work();
  team->wait();
}

}  // namespace blocksparse::cpu
