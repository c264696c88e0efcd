#include "prepared_store.h"

#include <algorithm>

#include "tensorflow/core/common_runtime/dma_helper.h"

namespace blocksparse {
namespace {

tensorflow::TensorBuffer* BufferOf(const tensorflow::Tensor& tensor) {
  return const_cast<tensorflow::TensorBuffer*>(tensorflow::DMAHelper::buffer(&tensor));
}

}  // namespace

// Never destroyed: TensorFlow's threads may outlive static destructors, and its allocators may not.
PreparedStore& PreparedStore::Get() {
  static PreparedStore& store = *new PreparedStore;
  return store;
}

std::shared_ptr<bs_prepared> PreparedStore::Find(const Key& key, Weights weights, const bs_convolution* convolution,
                                                 const bs_call& call) {
  // Memory that TensorFlow has borrowed, as from NumPy, may change behind its back.
  uint64_t hash = 0;
  for (const tensorflow::Tensor* weight : weights) {
    if (BufferOf(*weight)->RefCountIsOne()) return nullptr;  // it ends with this call
    if (BufferOf(*weight)->root_buffer()->OwnsMemory()) continue;
    if (call.backend != BS_CPU) return nullptr;
    if (weight != weights.front()) {
      hash = hash * 31 + std::hash<std::string_view>{}(weight->tensor_data());
    } else if (bs_hash_weights(convolution, &call, &hash) != BS_OK) {
      return nullptr;
    }
  }

  std::vector<Entry> dropped;
  const std::lock_guard<std::mutex> lock(mutex_);
  const void* filter = weights.front()->data();
  const auto is_same = [](const tensorflow::Tensor* given, const tensorflow::Tensor& held) {
    return BufferOf(*given) == BufferOf(held) && given->dtype() == held.dtype();
  };
  for (auto [found, end] = entries_.equal_range(filter); found != end; ++found) {
    Entry& entry = found->second;
    if (entry.layer != key.layer) continue;
    if (!std::equal(weights.begin(), weights.end(), entry.weights.begin(), entry.weights.end(), is_same)) continue;
    if (entry.hash == hash) return entry.prepared;
    dropped.push_back(std::move(entries_.extract(found).mapped()));
    break;
  }

  DropUnused(dropped);
  if (entries_.count(filter) >= kMostEntriesOfFilter) dropped.push_back(std::move(entries_.extract(filter).mapped()));
  bs_prepared* prepared = nullptr;
  if (bs_prepared_create(&prepared) != BS_OK) return nullptr;
  Entry entry{key.channel_map, key.layer, {}, hash, {prepared, bs_prepared_destroy}};
  for (const tensorflow::Tensor* weight : weights) entry.weights.push_back(*weight);
  return entries_.emplace(filter, std::move(entry))->second.prepared;
}

void PreparedStore::Release(size_t channel_map) {
  std::vector<Entry> dropped;
  const std::lock_guard<std::mutex> lock(mutex_);
  DropIf([&](const Entry& entry) { return entry.channel_map == channel_map; }, dropped);
}

void PreparedStore::Sweep() {
  std::vector<Entry> dropped;
  const std::lock_guard<std::mutex> lock(mutex_);
  DropUnused(dropped);
}

template <typename Predicate>
void PreparedStore::DropIf(Predicate predicate, std::vector<Entry>& dropped) {
  for (auto next = entries_.begin(); next != entries_.end();) {
    const auto entry = next++;
    if (predicate(entry->second)) dropped.push_back(std::move(entries_.extract(entry).mapped()));
  }
}

void PreparedStore::DropUnused(std::vector<Entry>& dropped) {
  std::unordered_map<const tensorflow::TensorBuffer*, int> own_references;
  for (const auto& [filter, entry] : entries_) {
    for (const tensorflow::Tensor& weight : entry.weights) ++own_references[BufferOf(weight)];
  }
  const auto is_unused = [&](const tensorflow::Tensor& weight) {
    return BufferOf(weight)->RefCount() == own_references[BufferOf(weight)];
  };
  DropIf([&](const Entry& entry) { return std::any_of(entry.weights.begin(), entry.weights.end(), is_unused); },
         dropped);
}

}  // namespace blocksparse

// A callback of Python's garbage collector, which is what frees a model.
extern "C" BS_API void bs_tensorflow_sweep(void* /*phase*/, void* /*details*/) {
  blocksparse::PreparedStore::Get().Sweep();
}
