#include "cpu/common/isa.h"

#include <strings.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <vector>

#include "core/error.h"

namespace blocksparse::cpu {
namespace {

const std::vector<Isa>& available_isas() {
  static const std::vector<Isa>& isas = *new std::vector<Isa>([] {
    std::vector<Isa> found;
#ifdef __x86_64__
    // Every processor with AVX2 and FMA also has F16C.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
        found.push_back({"avx512", IsaId::avx512});
      }
      found.push_back({"avx2", IsaId::avx2});
    }
#endif
    found.push_back({"baseline", IsaId::baseline});
#ifdef BS_ONLY_ISA
    const auto is_absent = [](const Isa& isa) { return isa.id != IsaId::BS_ONLY_ISA; };
    found.erase(std::remove_if(found.begin(), found.end(), is_absent), found.end());
    require(!found.empty(), "this build is for one instruction set, which the processor lacks");
#endif
    return found;
  }());
  return isas;
}

const Isa& find_isa(const char* setting, const char* name) {
  for (const Isa& isa : available_isas()) {
    if (strcasecmp(isa.name, name) == 0) return isa;
  }
  fail(BS_INVALID_ARGUMENT, setting, " is \"", name, "\", but this processor runs: ", available_isa_names());
}

std::atomic<const Isa*> forced{nullptr};

}  // namespace

const std::string& available_isa_names() {
  static const std::string& names = *new std::string([] {
    std::string text;
    for (const Isa& isa : available_isas()) text += (text.empty() ? "" : " ") + std::string(isa.name);
    return text;
  }());
  return names;
}

const Isa& current_isa() {
  if (const Isa* isa = forced.load()) return *isa;
  static const char* const setting = std::getenv("BLOCKSPARSE_CPU_ISA");
  static const Isa& preferred = setting && *setting ? find_isa("BLOCKSPARSE_CPU_ISA", setting) : available_isas()[0];
  return preferred;
}

void force_isa(const char* name) { forced = name ? &find_isa("the instruction set", name) : nullptr; }

bool has_bfloat16_dot_products() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

}  // namespace blocksparse::cpu
