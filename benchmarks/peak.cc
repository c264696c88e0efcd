// Prints the float32 multiply-add peak in GFLOP/s, with all threads running at once, on the widest vectors that the
// compiler flags allow. Usage: peak THREADS

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

namespace {

// The chains are enough to hide the latency on every unit, and few enough to stay in registers.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kChains = 24;
#elif defined(__AVX__)
constexpr int kLanes = 8, kChains = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kChains = 24;
#else
constexpr int kLanes = 4, kChains = 12;
#endif
constexpr int kSteps = 120'000'000 / kChains;
constexpr int kTrials = 25;

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));

void MultiplyAdd() {
  volatile float opaque = 0.5f;  // keeps the compiler from folding, merging or dropping the chains
  const Vector factor = Vector{} + opaque, term = Vector{} + opaque;
  Vector chains[kChains];
#pragma GCC unroll 24
  for (Vector& chain : chains) chain = Vector{} + opaque;
  for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 24
    for (Vector& chain : chains) chain = chain * factor + term;
  }
  Vector sum{};
#pragma GCC unroll 24
  for (const Vector& chain : chains) sum += chain;
  for (int lane = 0; lane < kLanes; ++lane) opaque = sum[lane];
}

double Trial(int thread_count) {
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::thread> threads;
  for (int i = 0; i < thread_count; ++i) threads.emplace_back(MultiplyAdd);
  for (std::thread& thread : threads) thread.join();
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  return 2.0 * kLanes * kChains * kSteps * thread_count / seconds.count() / 1e9;
}

}  // namespace

int main(int argc, char** argv) {
  const int thread_count = argc == 2 ? std::atoi(argv[1]) : 0;
  if (thread_count < 1) {
    std::fputs("usage: peak THREADS\n", stderr);
    return 2;
  }
  double best = 0;  // noise can only slow a trial down
  for (int trial = 0; trial < kTrials; ++trial) best = std::max(best, Trial(thread_count));
  std::printf("%.1f\n", best);
}
