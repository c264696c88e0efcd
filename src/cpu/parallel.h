// Shares tasks among the caller's threads.
#pragma once

#include <cstdint>
#include <functional>

#include "blocksparse.h"

namespace blocksparse::cpu {

// Calls body(worker, task) for every task, handed out in order, on up to `workers` threads. The body must not throw.
// It may wait for work that an earlier task has begun, since that task is on a running thread.
void run_tasks(const bs_threads* threads, int workers, int64_t tasks, const std::function<void(int, int64_t)>& body);

}  // namespace blocksparse::cpu
