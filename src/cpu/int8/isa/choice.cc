#include "cpu/int8/choice.h"

#include <strings.h>

#include <atomic>
#include <cstdlib>
#include <vector>

#include "core/error.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace blocksparse::cpu::int8 {
namespace {

// The best first.
std::vector<const Kernels*> find_available() {
  std::vector<const Kernels*> found;
#if defined(BS_EMULATES_INT8)
  found = {&avx2, &avx512_vnni, &avx_vnni, &arm_dot};
#elif defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      found.push_back(&avx512_vnni);
    }
#ifdef BS_HAS_AVX_VNNI  // older compilers lack it
    unsigned features, unused;
    if (__get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features >> 4 & 1) found.push_back(&avx_vnni);
#endif
    found.push_back(&avx2);
  }
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&arm_dot);
#endif
  found.push_back(&portable);
  return found;
}

// Never destroyed, like the names: other threads may outlive static destructors.
const std::vector<const Kernels*>& available() {
  static const auto& all = *new std::vector<const Kernels*>(find_available());
  return all;
}

const Kernels& find(const char* setting, const char* name) {
  for (const Kernels* kernels : available()) {
    if (strcasecmp(kernels->name, name) == 0) return *kernels;
  }
  fail(BS_INVALID_ARGUMENT, setting, " is \"", name, "\", but this processor runs: ", available_names());
}

std::atomic<const Kernels*> forced{nullptr};

}  // namespace

const std::string& available_names() {
  static const std::string& names = *new std::string([] {
    std::string text;
    for (const Kernels* kernels : available()) text += (text.empty() ? "" : " ") + std::string(kernels->name);
    return text;
  }());
  return names;
}

const Kernels& current_kernels() {
  if (const Kernels* kernels = forced.load()) return *kernels;
  static const char* const setting = std::getenv("BLOCKSPARSE_INT8_ISA");
  static const Kernels& preferred = setting && *setting ? find("BLOCKSPARSE_INT8_ISA", setting) : *available()[0];
  return preferred;
}

void force_kernels(const char* name) { forced = name ? &find("the int8 instruction set", name) : nullptr; }

}  // namespace blocksparse::cpu::int8
