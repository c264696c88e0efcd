#include "gpu/trial.h"

#include <cmath>
#include <cstring>

#include "gpu/tolerance.h"

namespace blocksparse::gpu {
namespace {

constexpr unsigned char kPoison = 0xFF;   // a NaN in every dtype
constexpr int kMicrosecondsToQueue = 50;  // a call, with room to spare

double value_of(int32_t dtype, uint64_t bits) {
  if (dtype == BS_FLOAT64) return __builtin_bit_cast(double, bits);
  if (dtype != BS_FLOAT16) return __builtin_bit_cast(float, uint32_t(bits << (dtype == BS_BFLOAT16 ? 16 : 0)));
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                     : std::ldexp(fraction + (exponent ? 1024 : 0), std::max(exponent, 1) - 25);
  return bits >> 15 ? -size : size;
}

}  // namespace

Trial::Trial(const cuda::Request& request, const Tensors& like, const bs_cuda_context& context, const Contender& plain)
    : request_(request), context_(context), queue_(cuda::device_facts().queue(context.stream)), tensors_(like) {
  const auto& [pass, dtype, layout, batch, needs_plain_sums] = request.problem;
  const ChannelGrid& channels = request.plan.channel_grid(pass);
  const ImageGrid& image = request.plan.image_grid(pass);
  const int64_t sources = batch * channels.source_channels * image.source_positions();
  const int64_t outputs = batch * channels.result_channels * image.result_positions();
  const int64_t weights = request.plan.weight_count(), results = pass == BS_UPDAT ? weights : outputs;

  tensors_.source = make_random(dtype, sources, like.source);
  tensors_.operand = make_random(dtype, pass == BS_UPDAT ? outputs : weights, like.operand);
  bs_epilogue& epilogue = tensors_.epilogue;
  for (const void** vector : {&epilogue.scale, &epilogue.bias}) {
    if (*vector) *vector = make_random(epilogue.vector_dtype, channels.result_channels, *vector);
  }
  if (epilogue.residual) epilogue.residual = make_random(dtype, results, epilogue.residual);
  char* want = make_tensor(dtype, results, like.result);
  result_ = {make_tensor(dtype, results, like.result), results * element_bytes(dtype)};

  const Tolerance tolerance(request, epilogue);
  float* allowed = reinterpret_cast<float*>(make_tensor(BS_FLOAT32, tolerance.absolute.size(), nullptr));
  cuda::copy_on(context.stream, allowed, tolerance.absolute.data(), tolerance.absolute.size() * sizeof(float));
  auto* findings = reinterpret_cast<cuda::Findings*>(make_tensor(BS_FLOAT32, sizeof(cuda::Findings) / 4, nullptr));
  const int64_t channel_stride = layout == BS_CHANNELS_LAST ? 1 : image.result_positions();
  comparison_ = {result_.start,      want,    results, channel_stride, int64_t(tolerance.absolute.size()), allowed,
                 tolerance.relative, findings};
  tensors_.stall_flag = &findings->has_stalled;

  provide_scratch(plain.scratch_bytes());
  tensors_.result = want, tensors_.prepared = nullptr;
  plain.run(tensors_, context);
  cuda::synchronize(context.stream);
  tensors_.result = result_.start;
  if (like.prepared) prepared_ = std::make_unique<Cache>();
}

cuda::DeviceMemory Trial::allocate(int64_t bytes) const {
  bytes += 2 * Guarded::kZoneBytes + 2 * cuda::kScratchAlignment;
  const cuda::DeviceMemory memory = cuda::try_scratch(context_, bytes);
  if (!memory) fail(BS_OUT_OF_MEMORY, "the GPU has no room for ", bytes, " bytes of scratch");
  return memory;
}

char* Trial::make_tensor(int32_t dtype, int64_t count, const void* like) {
  char* start = cuda::aligned(memory_.emplace_back(allocate(count * element_bytes(dtype))).get());
  return start + Guarded::kZoneBytes + (is_aligned(like) ? 0 : element_bytes(dtype));
}

// What lies around it is poisoned, so that a read past its ends shows in the result.
const void* Trial::make_random(int32_t dtype, int64_t count, const void* like) {
  char* tensor = make_tensor(dtype, count, like);
  poison({tensor, count * element_bytes(dtype)});
  cuda::fill_randomly(queue_, dtype, tensor, count, memory_.size());
  return tensor;
}

// One allocation serves many contenders, since XLA takes nothing back before the call ends.
void Trial::provide_scratch(size_t bytes) {
  if (!scratch_memory_ || bytes > scratch_capacity_) {
    scratch_capacity_ = std::max(bytes, std::min<size_t>(2 * scratch_capacity_, context_.workspace_byte_limit));
    scratch_memory_.reset();
    scratch_memory_ = allocate(scratch_capacity_);
  }
  scratch_ = {cuda::aligned(scratch_memory_.get()) + Guarded::kZoneBytes, int64_t(bytes)};
  tensors_.scratch = scratch_.start, tensors_.scratch_bytes = bytes;
}

void Trial::poison(const Guarded& memory) const {
  cuda::fill_on(context_.stream, memory.start - Guarded::kZoneBytes, kPoison, memory.bytes + 2 * Guarded::kZoneBytes);
}

std::string Trial::check(const Contender& contender) {
  provide_scratch(contender.scratch_bytes());
  if (prepared_) tensors_.prepared = (prepared_ = std::make_unique<Cache>()).get();  // frees the last one's packing
  poison(result_);
  poison(scratch_);
  static const cuda::Findings kNone;
  cuda::copy_on(context_.stream, comparison_.findings, &kNone, sizeof kNone);
  contender.run(tensors_, context_);
  return inspect();
}

// The stream is held up while the calls are queued, or a short kernel would only show how fast the host launches.
float Trial::milliseconds(const Contender& contender, int runs) {
  cuda::pause_on(context_.stream, runs * kMicrosecondsToQueue);
  const auto queue = [&] {
    for (int run = 0; run < runs; ++run) contender.run(tensors_, context_);
  };
  return cuda::milliseconds_of(context_.stream, queue) / runs;
}

std::string Trial::inspect() const {
  cuda::compare(queue_, request_.problem.dtype, comparison_);
  cuda::Findings found;
  cuda::copy_on(context_.stream, &found, comparison_.findings, sizeof found);
  cuda::synchronize(context_.stream);
  if (found.has_stalled) return "it gave up waiting at a barrier";
  if (found.wrong_count > 0) {
    return join(found.wrong_count, " of its ", comparison_.count, " results are wrong, and the first is ",
                describe_element(found.first_wrong));
  }
  if (!has_intact_zones(result_)) return "it wrote outside its result";
  return has_intact_zones(scratch_) ? "" : "it wrote outside its scratch";
}

bool Trial::has_intact_zones(const Guarded& memory) const {
  std::vector<unsigned char> zones(2 * Guarded::kZoneBytes);
  cuda::copy_on(context_.stream, zones.data(), memory.start - Guarded::kZoneBytes, Guarded::kZoneBytes);
  cuda::copy_on(context_.stream, &zones[Guarded::kZoneBytes], memory.start + memory.bytes, Guarded::kZoneBytes);
  cuda::synchronize(context_.stream);
  return std::all_of(zones.begin(), zones.end(), [](unsigned char byte) { return byte == kPoison; });
}

std::string Trial::describe_element(int64_t index) const {
  const Problem& problem = request_.problem;
  const int64_t size = element_bytes(problem.dtype);
  uint64_t got = 0, want = 0;
  cuda::copy_on(context_.stream, &got, static_cast<const char*>(comparison_.got) + index * size, size);
  cuda::copy_on(context_.stream, &want, static_cast<const char*>(comparison_.want) + index * size, size);
  cuda::synchronize(context_.stream);

  const int64_t positions = request_.plan.image_grid(problem.pass).result_positions(), channels = comparison_.channels;
  const std::string place = problem.pass == BS_UPDAT
                                ? join("weight ", index)
                                : join("sample ", index / positions / channels, ", position ",
                                       index / (problem.layout == BS_CHANNELS_LAST ? channels : 1) % positions,
                                       ", channel ", index / comparison_.channel_stride % channels);
  const bool is_unwritten = got == ~uint64_t{0} >> (64 - 8 * size);
  return join(place, ": ", is_unwritten ? "unwritten" : join(value_of(problem.dtype, got)), " for ",
              value_of(problem.dtype, want));
}

}  // namespace blocksparse::gpu
