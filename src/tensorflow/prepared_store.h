// The process's prepared weights, found by the buffers that hold the filter and the vectors.
//
// TensorFlow writes into a resource variable's buffer, or hands a buffer on to an op's output, only while nobody else
// holds it (resource_var.h, PrepareToUpdateVariable). The store holds each buffer that it has seen, so any update goes
// to a new one, and the same buffer means the same values. These are the exceptions:
//   - A reference variable is updated in place. Python sets `prepare` only for resource variables.
//   - Once a variable has had a sparse update, every read of it is a fresh copy. Those are not worth preparing.
//   - Memory that is *exposed* can change behind TensorFlow's back. On the CPU a hash must then match as well, up to
//     and including the first call after the exposure has ended. On a GPU such weights are not prepared.
//
// Memory is exposed if TensorFlow has borrowed it, or has lent it to a view. A view holds a reference to the buffer,
// so the count shows it. One that comes and goes between two calls leaves no such trace: Python reports those that
// DLPack makes, and for NumPy's read-only ones each call on the CPU compares a few samples of the weights.
//
// It is one store rather than one to a kernel, since eager mode shares a kernel among equal layers and never frees it.
#pragma once

#include <array>
#include <atomic>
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
  using WeightSet = uint32_t;  // with a bit for each
  using Hashes = std::array<uint64_t, 1 + BS_VECTOR_COUNT>;

  static PreparedStore& Get();

  // For a call that has its tensors. Null if the weights cannot be trusted to stay, or will not come again.
  // `input_holders` is the op's attribute.
  std::shared_ptr<bs_prepared> Find(const Key& key, Weights weights, int64_t input_holders,
                                    const bs_convolution* convolution, const bs_call& call);

  // Hears that a view of this memory has been handed out.
  void Expose(const char* start, size_t bytes);

  // Lets go of weights that are about to be updated, which TensorFlow would otherwise have to copy first.
  void Release(size_t channel_map);
  // Drops the entries whose weights nobody else holds any longer. Every new entry does so too.
  void Sweep();

  int64_t filter_hashes() const { return filter_hashes_; }  // for tests

 private:
  struct Entry {
    size_t channel_map, layer;
    std::vector<tensorflow::Tensor> weights;
    Hashes hashes;  // these two are of the weights as they were prepared, on the CPU
    uint64_t samples;
    WeightSet exposed;  // at or since the last call
    std::shared_ptr<bs_prepared> prepared;
  };
  // Layers may share a filter, as after one's is assigned to another's.
  static constexpr size_t kMostEntriesOfFilter = 8;

  using Entries = std::unordered_multimap<const void*, Entry>;  // by the filter's address

  // All these need the lock.
  Entries::iterator Lookup(const Key& key, Weights weights);
  // Than a variable, the call and the store.
  WeightSet WithOtherHolders(Weights weights, int64_t input_holders) const;
  // The caller destroys `dropped` once it has unlocked: a borrowed buffer's owner may run any code then.
  void Drop(Entries::iterator entry, std::vector<Entry>& dropped);
  template <typename Predicate>
  void DropIf(Predicate predicate, std::vector<Entry>& dropped);
  void DropUnused(std::vector<Entry>& dropped);

  std::mutex mutex_;
  Entries entries_;
  std::atomic<int64_t> filter_hashes_{0};
  uint64_t exposures_ = 0;  // calls of Expose
  std::unordered_map<const tensorflow::TensorBuffer*, int> own_references_;
};

}  // namespace blocksparse
