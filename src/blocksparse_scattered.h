/* For a front end whose filter lies scattered over a larger array, such as a dense weight with zeros. */
#ifndef BLOCKSPARSE_SCATTERED_H_
#define BLOCKSPARSE_SCATTERED_H_

#include "blocksparse.h"

#ifdef __cplusplus
extern "C" {
#endif

#define BS_LINE_BYTES 64

/* The part of an array in the host's memory that holds a filter. Line n starts at byte n * BS_LINE_BYTES, and the
 * array's end may cut the last line short. */
typedef struct {
  const void* array;
  int64_t array_bytes;
  const uint32_t* lines;
  int64_t line_count;
} bs_scattered;

/* A 64-bit hash of those lines, and of no other memory. It tells when to gather and prepare the filter again. */
BS_API bs_status bs_hash_scattered(const bs_scattered* filter, const bs_threads* threads, uint64_t* hash);

#ifdef __cplusplus
}
#endif

#endif /* BLOCKSPARSE_SCATTERED_H_ */
