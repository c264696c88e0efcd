// The parts of AddressSanitizer's interface that the shim needs. They are null where its runtime is not loaded.
#pragma once

#include <cstddef>

extern "C" {
#define BS_WEAK __attribute__((weak, visibility("default")))
BS_WEAK void __asan_poison_memory_region(const volatile void* start, size_t bytes);
BS_WEAK void __asan_unpoison_memory_region(const volatile void* start, size_t bytes);
BS_WEAK void __sanitizer_start_switch_fiber(void** fake_stack, const void* bottom, size_t bytes);
BS_WEAK void __sanitizer_finish_switch_fiber(void* fake_stack, const void** old_bottom, size_t* old_bytes);
#undef BS_WEAK
}
