#include "cpu/common/parallel.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

namespace blocksparse::cpu {
namespace {

// Waking from a sleep costs about as much as a small task, and the last tasks usually end close together.
constexpr std::chrono::microseconds kSpinTime{300};

// Outlives the call for the sake of helpers that start late. They find no task, so they never touch `body`.
struct Team {
  Team(int64_t count, const std::function<void(int, int64_t)>& function) : tasks(count), body(function) {}

  void work() {
    const int worker = next_worker++;
    for (int64_t task; (task = next_task++) < tasks;) {
      body(worker, task);
      if (++finished == tasks) {
        const std::lock_guard<std::mutex> lock(mutex);
        all_finished.notify_one();
      }
    }
  }

  void wait() {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (finished != tasks && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    std::unique_lock<std::mutex> lock(mutex);
    all_finished.wait(lock, [&] { return finished == tasks; });
  }

  const int64_t tasks;
  const std::function<void(int, int64_t)>& body;
  std::atomic<int> next_worker{0};
  std::atomic<int64_t> next_task{0}, finished{0};
  std::mutex mutex;
  std::condition_variable all_finished;
};

void help(void* argument) {
  const std::unique_ptr<std::shared_ptr<Team>> team(static_cast<std::shared_ptr<Team>*>(argument));
  (*team)->work();
}

// Always on the whole pool, since OpenMP ends the threads that a smaller team leaves out.
void fork_and_join(const bs_threads& threads, int workers, Team& team) {
  struct Fork {
    Team& team;
    std::atomic<int> free_places;
  } fork{team, {workers}};
  const auto join = [](void* argument) {
    Fork& own = *static_cast<Fork*>(argument);
    if (own.free_places-- > 0) own.team.work();
  };
  threads.fork_join(join, &fork, threads.count, 0);
}

}  // namespace

void run_tasks(const bs_threads* threads, int workers, int64_t tasks, const std::function<void(int, int64_t)>& body) {
  const auto team = std::make_shared<Team>(tasks, body);
  if (workers > 1 && threads->fork_join) return fork_and_join(*threads, workers, *team);
  for (int helper = 1; helper < workers; ++helper) {
    auto* reference = new (std::nothrow) std::shared_ptr<Team>(team);
    if (reference) threads->submit(threads->pool, help, reference);
  }
  team->work();
  team->wait();
}

}  // namespace blocksparse::cpu
