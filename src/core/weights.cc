#include "core/weights.h"

#include "core/arithmetic.h"
#include "core/hashing.h"

namespace blocksparse {
namespace {

constexpr int64_t kAlignment = 256;

int32_t dtype_of_sums(const bs_call& call) { return call.source.dtype == BS_FLOAT64 ? BS_FLOAT64 : BS_FLOAT32; }

// What has to be made of a call's weights, and where it goes in one block of memory: the folded vectors come first.
class Conversion {
 public:
  explicit Conversion(const CheckedCall& checked)
      : call_(checked.call), channels_(checked.plan->channel_grid(call_.pass).result_channels) {
    if (checked.problem.batch == 0) return;
    if (needs_folding()) folded_bytes_ = round_up(2 * channels_ * element_bytes(dtype_of_sums(call_)), kAlignment);
    if (call_.operand.dtype != call_.source.dtype)
      rounded_bytes_ = call_.operand.shape[0] * element_bytes(call_.source.dtype);
  }

  size_t bytes() const {
    return folds() || rounds() ? kAlignment + folded_bytes_ + round_up(rounded_bytes_, kAlignment) : 0;
  }
  bool folds() const { return folded_bytes_ > 0; }
  bool rounds() const { return rounded_bytes_ > 0; }

  char* scales(void* memory) const {
    return static_cast<char*>(memory) + -reinterpret_cast<uintptr_t>(memory) % kAlignment;
  }
  char* biases(void* memory) const { return scales(memory) + channels_ * element_bytes(dtype_of_sums(call_)); }
  char* filter(void* memory) const { return scales(memory) + folded_bytes_; }

  void fill(const Backend& backend, void* memory) const {
    if (folds()) {
      const double epsilon = call_.vectors[BS_VARIANCE].given ? call_.epsilon : 0;
      Folding job{{}, {}, epsilon, channels_, call_.source.dtype == BS_FLOAT64, scales(memory)};
      for (int vector = 0; vector < BS_VECTOR_COUNT; ++vector) {
        job.vectors[vector] = call_.vectors[vector].given ? call_.vectors[vector].data : nullptr;
        job.vector_dtypes[vector] = call_.vectors[vector].dtype;
      }
      backend.fold(job);
    }
    if (rounds()) {
      backend.round(
          {static_cast<const float*>(call_.operand.data), call_.operand.shape[0], call_.source.dtype, filter(memory)});
    }
  }

 private:
  bool needs_folding() const {
    const bs_tensor &scale = call_.vectors[BS_SCALE], &bias = call_.vectors[BS_BIAS];
    const auto is_taken = [&](const bs_tensor& vector) {
      return !vector.given || vector.dtype == call_.source.dtype || vector.dtype == dtype_of_sums(call_);
    };
    return call_.vectors[BS_VARIANCE].given || !is_taken(scale) || !is_taken(bias) ||
           (scale.given && bias.given && scale.dtype != bias.dtype);
  }

  const bs_call& call_;
  int32_t channels_;
  int64_t folded_bytes_ = 0, rounded_bytes_ = 0;
};

struct CannotKeep {};

struct Kept {
  Kept(const Conversion& conversion, const Backend& backend)
      : memory(backend.keep(conversion.bytes(), [&](void* own) { conversion.fill(backend, own); })) {
    if (!memory) throw CannotKeep{};
  }

  Backend::Memory memory;
};

// Null if the back end cannot keep them now. A later call tries again.
Backend::Memory find_prepared(const bs_call& call, const Conversion& conversion, const Backend& backend) {
  Cache::Key key = backend.place();
  const int64_t details[] = {call.backend, call.pass, call.source.dtype, conversion.folds(),
                             static_cast<int64_t>(conversion.bytes())};
  std::copy(std::begin(details), std::end(details), key.end() - std::size(details));
  try {
    const Backend::Memory memory = call.prepared->cache.get<Kept>(key, conversion, backend)->memory;
    backend.hold(memory);
    return memory;
  } catch (const CannotKeep&) {
    return nullptr;
  }
}

// Four independent chains keep up with memory, where one would wait for each product.
uint64_t hash_bytes(uint64_t seed, const char* bytes, size_t size) {
  constexpr int kChains = 4;
  uint64_t chains[kChains] = {seed, seed + 1, seed + 2, seed + 3}, words[2 * kChains];
  const auto absorb = [&] {
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; ++chain)
      chains[chain] = mix(words[2 * chain], words[2 * chain + 1] ^ chains[chain]);
  };
  for (; size >= sizeof words; bytes += sizeof words, size -= sizeof words) {
    std::memcpy(words, bytes, sizeof words);
    absorb();
  }
  std::memset(words, 0, sizeof words);
  std::memcpy(words, bytes, size);
  absorb();
  return mix(mix(chains[0], chains[1]), mix(chains[2], chains[3]));
}

uint64_t hash_tensor(uint64_t seed, const bs_tensor& tensor, const bs_threads& threads) {
  constexpr int64_t kPieceBytes = 64 << 10;
  const int64_t bytes = bytes_of(tensor), pieces = bytes / kPieceBytes + 1;
  return sum_of_hashes(threads, pieces, [&](int64_t piece) {
    const int64_t start = piece * kPieceBytes;
    return hash_bytes(mix(seed, piece), static_cast<const char*>(tensor.data) + start,
                      std::min(kPieceBytes, bytes - start));
  });
}

}  // namespace

size_t Weights::scratch_bytes(const CheckedCall& checked) { return Conversion(checked).bytes(); }

Weights::Weights(const CheckedCall& checked, const Backend& backend) : operand_(checked.call.operand.data) {
  const bs_call& call = checked.call;
  const auto data = [](const bs_tensor& tensor) { return tensor.given ? tensor.data : nullptr; };
  const bs_tensor &scale = call.vectors[BS_SCALE], &bias = call.vectors[BS_BIAS];
  const int32_t vector_dtype = scale.given ? scale.dtype : bias.given ? bias.dtype : call.source.dtype;
  epilogue_ = {data(scale), data(bias), data(call.residual), vector_dtype, call.activation, call.slope};

  const Conversion conversion(checked);
  if (conversion.bytes() == 0) return;
  if (call.prepared) memory_ = find_prepared(call, conversion, backend);
  void* memory = memory_.get();
  if (!memory) {
    if (!call.scratch) memory_ = backend.scratch(conversion.bytes());
    memory = call.scratch ? call.scratch : memory_.get();
    conversion.fill(backend, memory);
  }
  if (conversion.rounds()) operand_ = conversion.filter(memory);
  if (conversion.folds()) {
    epilogue_.scale = conversion.scales(memory);
    epilogue_.bias = conversion.biases(memory);
    epilogue_.vector_dtype = dtype_of_sums(call);
  }
}

uint64_t hash_weights(const CheckedCall& checked) {
  const bs_call& call = checked.call;
  require(call.backend == BS_CPU && call.pass != BS_UPDAT, "only a filter in the host's memory can be hashed");
  checked.check_weight_addresses();
  uint64_t hash = 0;
  const auto add = [&](const bs_tensor& tensor) {
    hash = tensor.given ? hash_tensor(hash + tensor.dtype, tensor, call.threads) : mix(hash, 0);
  };
  add(call.operand);
  for (const bs_tensor& vector : call.vectors) add(vector);
  return hash;
}

}  // namespace blocksparse
