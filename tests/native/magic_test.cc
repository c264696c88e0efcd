// The core's magic division, on every dividend of some divisors, and with --every-divisor on the deciding dividends
// of all of them.
#include <cstdio>
#include <cstring>

#include "core/plan.h"

using namespace blocksparse;

static bool is_exact_for_every_dividend(int32_t divisor) {
  const Magic magic = make_magic(divisor);
  bool exact = true;
  for (int64_t n = 0; n <= kMaxIndex; ++n) {
    exact &= static_cast<uint64_t>(n - int64_t{magic.divide(n)} * divisor) < static_cast<uint64_t>(divisor);
  }
  return exact;
}

static bool is_exact_for_the_largest_dividends(int32_t divisor) {
  const Magic magic = make_magic(divisor);
  const int32_t quotient = INT32_MAX / divisor, multiple = quotient * divisor;
  return magic.divide(INT32_MAX) == quotient && magic.divide(multiple) == quotient &&
         magic.divide(multiple - 1) == quotient - 1;
}

int main(int argc, char** argv) {
  const int64_t last_divisor = argc > 1 && std::strcmp(argv[1], "--every-divisor") == 0 ? kMaxIndex : 1 << 24;
  int64_t wrong = 0;
  for (int32_t divisor : {7, 49, INT32_MAX}) wrong += !is_exact_for_every_dividend(divisor);
  for (int64_t divisor = 1; divisor <= last_divisor; ++divisor) wrong += !is_exact_for_the_largest_dividends(divisor);
  std::printf("magic division: %ld wrong among the divisors up to %ld\n", wrong, last_divisor);
  return wrong != 0;
}
