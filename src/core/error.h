// Failures travel as exceptions inside the core and become statuses at the C API.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <new>
#include <sstream>
#include <stdexcept>
#include <string>

#include "blocksparse.h"

namespace blocksparse {

struct Error : std::runtime_error {
  Error(bs_status code, const std::string& message) : std::runtime_error(message), status(code) {}
  bs_status status;
};

template <typename... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(bs_status status, Parts... parts) {
  throw Error(status, join(parts...));
}

template <typename... Parts>
inline void require(bool condition, Parts... parts) {
  if (!condition) fail(BS_INVALID_ARGUMENT, parts...);
}

inline void require_range(const char* name, int64_t value, int64_t low, int64_t high) {
  require(low <= value && value <= high, name, " must be from ", low, " to ", high, ", got ", value);
}

inline int64_t checked_product(const char* name, std::initializer_list<int64_t> factors) {
  int64_t product = 1;
  for (int64_t factor : factors) require(!__builtin_mul_overflow(product, factor, &product), name, " exceeds 2^63");
  return product;
}

bs_status remember_error(bs_status status, const char* message) noexcept;

template <typename Body>
bs_status guarded(Body body) noexcept {
  try {
    body();
    return BS_OK;
  } catch (const Error& error) {
    return remember_error(error.status, error.what());
  } catch (const std::bad_alloc&) {
    return remember_error(BS_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return remember_error(BS_INTERNAL, error.what());
  }
}

}  // namespace blocksparse
