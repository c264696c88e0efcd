// The process's prepared weights, found by the buffers that hold the filter and the vectors.
//
// TensorFlow writes into a resource variable's buffer, or hands a buffer on to an op's output, only while nobody else
// holds it (resource_var.h, PrepareToUpdateVariable). The store holds each buffer that it has seen, so any update goes
// to a new one, and the same buffer means the same values. There are three exceptions:
//   - A reference variable is updated in place. Python sets `prepare` only for resource variables.
//   - Memory borrowed from NumPy or DLPack can change behind TensorFlow's back. On the CPU a hash must match as well,
//     and on a GPU such weights are not prepared.
//   - Once a variable has had a sparse update, every read of it is a fresh copy. Those are not worth preparing.
//
// It is one store rather than one to a kernel, since eager mode shares a kernel among equal layers and never frees it.
#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "absl/types/span.h"
#include "blocksparse_call.h"
#include "tensorflow/core/framework/tensor.h"

namespace blocksparse {

class PreparedStore {
 public:
  // Hashes of an op's attributes: of its channel tables, and of all that gives its weights their meaning.
  struct Key {
    size_t channel_map, layer;
  };
  // The filter comes first.
  using Weights = absl::Span<const tensorflow::Tensor* const>;

  static PreparedStore& Get();

  // For a call that has its tensors. Null if the weights cannot be trusted to stay, or will not come again.
  std::shared_ptr<bs_prepared> Find(const Key& key, Weights weights, const bs_convolution* convolution,
                                    const bs_call& call);

  // Lets go of weights that are about to be updated, which TensorFlow would otherwise have to copy first.
  void Release(size_t channel_map);
  // Drops the entries whose weights nobody else holds any longer. Every new entry does so too.
  void Sweep();

 private:
  struct Entry {
    size_t channel_map, layer;
    std::vector<tensorflow::Tensor> weights;
    uint64_t hash;  // of borrowed memory, or else 0
    std::shared_ptr<bs_prepared> prepared;
  };
  // Layers may share a filter, as after one's is assigned to another's.
  static constexpr size_t kMostEntriesOfFilter = 8;

  // The caller destroys `dropped` once it has unlocked: a borrowed buffer's owner may run any code then.
  template <typename Predicate>
  void DropIf(Predicate predicate, std::vector<Entry>& dropped);
  void DropUnused(std::vector<Entry>& dropped);

  std::mutex mutex_;
  std::unordered_multimap<const void*, Entry> entries_;  // by the filter's address
};

}  // namespace blocksparse
