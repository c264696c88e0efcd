#include "prepared_store.h"

#include <algorithm>
#include <cstring>

#include "tensorflow/core/common_runtime/dma_helper.h"

namespace blocksparse {
namespace {

tensorflow::TensorBuffer* BufferOf(const tensorflow::Tensor& tensor) {
  return const_cast<tensorflow::TensorBuffer*>(tensorflow::DMAHelper::buffer(&tensor));
}

// A slice does not show who holds the rest of its buffer.
bool IsBorrowed(const tensorflow::Tensor* tensor) {
  tensorflow::TensorBuffer* buffer = BufferOf(*tensor);
  return buffer != buffer->root_buffer() || !buffer->OwnsMemory();
}

// A digest of the first, the middle and the last word of each.
uint64_t SamplesOf(PreparedStore::Weights weights) {
  uint64_t digest = 0;
  for (const tensorflow::Tensor* weight : weights) {
    const auto* bytes = static_cast<const char*>(weight->data());
    const size_t size = BufferOf(*weight)->size();
    if (size < sizeof digest) continue;
    for (const size_t start : {size_t{0}, (size - sizeof digest) / 2, size - sizeof digest}) {
      uint64_t word;
      std::memcpy(&word, bytes + start, sizeof word);
      digest = (digest ^ digest >> 29 ^ word) * 0x9e3779b97f4a7c15;
    }
  }
  return digest;
}

template <typename Tensors, typename Predicate>
PreparedStore::WeightSet SetOf(const Tensors& weights, Predicate is_in) {
  PreparedStore::WeightSet set = 0;
  for (size_t index = 0; index < weights.size(); ++index) set |= is_in(weights[index]) << index;
  return set;
}

// Each on its own: a bias is often borrowed from NumPy, and should not cost a hash of the filter.
bool Hash(PreparedStore::Weights weights, PreparedStore::WeightSet set, const bs_convolution* convolution,
          const bs_call& call, PreparedStore::Hashes& hashes) {
  for (size_t index = 1; index < weights.size(); ++index) {
    if (set >> index & 1) hashes[index] = std::hash<std::string_view>{}(weights[index]->tensor_data());
  }
  if (!(set & 1)) return true;
  bs_call of_filter = call;
  for (bs_tensor& vector : of_filter.vectors) vector.given = false;
  return bs_hash_weights(convolution, &of_filter, &hashes[0]) == BS_OK;
}

bool Agree(const PreparedStore::Hashes& a, const PreparedStore::Hashes& b, PreparedStore::WeightSet set) {
  for (size_t index = 0; index < a.size(); ++index) {
    if (set >> index & 1 && a[index] != b[index]) return false;
  }
  return true;
}

}  // namespace

// Never destroyed: TensorFlow's threads may outlive static destructors, and its allocators may not.
PreparedStore& PreparedStore::Get() {
  static PreparedStore& store = *new PreparedStore;
  return store;
}

std::shared_ptr<bs_prepared> PreparedStore::Find(const Key& key, Weights weights, int64_t input_holders,
                                                 const bs_convolution* convolution, const bs_call& call) {
  const auto ends_with_call = [](const tensorflow::Tensor* weight) { return BufferOf(*weight)->RefCountIsOne(); };
  if (std::any_of(weights.begin(), weights.end(), ends_with_call)) return nullptr;
  const bool on_cpu = call.backend == BS_CPU;
  const uint64_t samples = on_cpu ? SamplesOf(weights) : 0;
  const WeightSet all = (WeightSet{1} << weights.size()) - 1;

  std::vector<Entry> dropped;
  std::unique_lock<std::mutex> lock(mutex_);
  auto found = Lookup(key, weights);
  // Counted before the hashes are taken, so that a view cannot write and end unseen in between.
  const WeightSet exposed = SetOf(weights, IsBorrowed) | WithOtherHolders(weights, input_holders);
  const uint64_t exposures = exposures_;
  Hashes hashes{};
  // The lock is free meanwhile, so the entry may come or go.
  const auto take_hashes = [&](WeightSet set) {
    lock.unlock();
    filter_hashes_ += set & 1;
    const bool is_done = Hash(weights, set, convolution, call, hashes);
    lock.lock();
    found = Lookup(key, weights);
    return is_done;
  };

  if (found != entries_.end()) {
    // A concurrent call holds the buffers too. The CPU pays a hash for that doubt, but a GPU would pay a new packing,
    // and its memory gets out through DLPack alone.
    const WeightSet doubtful = found->second.samples != samples ? all : found->second.exposed | (on_cpu ? exposed : 0);
    if (!doubtful) return found->second.prepared;
    if (on_cpu && !take_hashes(doubtful)) return nullptr;
    if (on_cpu && found != entries_.end() && Agree(found->second.hashes, hashes, doubtful)) {
      Entry& entry = found->second;
      entry.exposed = exposed | (exposures == exposures_ ? entry.exposed & ~doubtful : entry.exposed);
      return entry.prepared;
    }
  }
  if (on_cpu && !take_hashes(all)) return nullptr;
  if (found != entries_.end()) Drop(found, dropped);
  if (!on_cpu && exposed) return nullptr;

  DropUnused(dropped);
  const void* filter = weights.front()->data();
  if (entries_.count(filter) >= kMostEntriesOfFilter) Drop(entries_.find(filter), dropped);
  bs_prepared* prepared = nullptr;
  if (bs_prepared_create(&prepared) != BS_OK) return nullptr;
  Entry entry{key.channel_map,
              key.layer,
              {},
              hashes,
              samples,
              exposures == exposures_ ? exposed : all,
              {prepared, bs_prepared_destroy}};
  for (const tensorflow::Tensor* weight : weights) {
    entry.weights.push_back(*weight);
    ++own_references_[BufferOf(*weight)];
  }
  return entries_.emplace(filter, std::move(entry))->second.prepared;
}

PreparedStore::Entries::iterator PreparedStore::Lookup(const Key& key, Weights weights) {
  const auto is_same = [](const tensorflow::Tensor* given, const tensorflow::Tensor& held) {
    return BufferOf(*given) == BufferOf(held) && given->dtype() == held.dtype();
  };
  for (auto [found, end] = entries_.equal_range(weights.front()->data()); found != end; ++found) {
    const Entry& entry = found->second;
    if (entry.layer != key.layer) continue;
    if (std::equal(weights.begin(), weights.end(), entry.weights.begin(), entry.weights.end(), is_same)) return found;
  }
  return entries_.end();
}

PreparedStore::WeightSet PreparedStore::WithOtherHolders(Weights weights, int64_t input_holders) const {
  return SetOf(weights, [&](const tensorflow::Tensor* weight) {
    const auto own = own_references_.find(BufferOf(*weight));
    return BufferOf(*weight)->RefCount() > 1 + input_holders + (own == own_references_.end() ? 0 : own->second);
  });
}

void PreparedStore::Expose(const char* start, size_t bytes) {
  const auto overlaps = [&](const tensorflow::Tensor& weight) {
    const auto* own = static_cast<const char*>(weight.data());
    return std::less<>{}(own, start + bytes) && std::less<>{}(start, own + BufferOf(weight)->size());
  };
  const std::lock_guard<std::mutex> lock(mutex_);
  ++exposures_;
  for (auto& [filter, entry] : entries_) {
    entry.exposed |= SetOf(entry.weights, overlaps);
  }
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

void PreparedStore::Drop(Entries::iterator entry, std::vector<Entry>& dropped) {
  for (const tensorflow::Tensor& weight : entry->second.weights) {
    if (--own_references_[BufferOf(weight)] == 0) own_references_.erase(BufferOf(weight));
  }
  dropped.push_back(std::move(entries_.extract(entry).mapped()));
}

template <typename Predicate>
void PreparedStore::DropIf(Predicate predicate, std::vector<Entry>& dropped) {
  std::vector<Entries::iterator> found;
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
    if (predicate(entry->second)) found.push_back(entry);
  }
  for (const auto entry : found) Drop(entry, dropped);
}

void PreparedStore::DropUnused(std::vector<Entry>& dropped) {
  const auto is_unused = [&](const tensorflow::Tensor& weight) {
    return BufferOf(weight)->RefCount() == own_references_.at(BufferOf(weight));
  };
  DropIf([&](const Entry& entry) { return std::any_of(entry.weights.begin(), entry.weights.end(), is_unused); },
         dropped);
}

}  // namespace blocksparse

// A callback of Python's garbage collector, which is what frees a model.
extern "C" BS_API void bs_tensorflow_sweep(void* /*phase*/, void* /*details*/) {
  blocksparse::PreparedStore::Get().Sweep();
}

extern "C" BS_API void bs_tensorflow_expose(const char* start, size_t bytes) {
  blocksparse::PreparedStore::Get().Expose(start, bytes);
}

extern "C" BS_API int64_t bs_tensorflow_hashes() { return blocksparse::PreparedStore::Get().filter_hashes(); }
