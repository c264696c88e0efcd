// Asks each algorithm what a call would cost, and takes the cheapest.
#include "cpu/dispatch.h"

#include <strings.h>

#include <cstdlib>

#include "core/error.h"

namespace blocksparse::cpu {

Offerer offer_direct, offer_winograd_1d, offer_indirect, offer_winograd_2d, offer_pointwise;

namespace {

struct Algorithm {
  const char* name;
  bool is_plain_sum;  // of products, with no transform
  Offerer* offer;
};

// The first takes any call, so it stands in for a forced algorithm that cannot.
constexpr Algorithm kAlgorithms[] = {
    {"direct-packed", true, offer_direct}, {"winograd-1d", false, offer_winograd_1d},
    {"indirect", true, offer_indirect},    {"winograd-2d", false, offer_winograd_2d},
    {"pointwise", true, offer_pointwise},
};

// A setting is a set of algorithms, with a bit for each.
using Setting = uint32_t;
constexpr Setting kAny = ~Setting{0};
constexpr char kPlainSums[] = "direct";

Setting bit_of(const Algorithm& algorithm) { return Setting{1} << (&algorithm - kAlgorithms); }

Setting plain_sums() {
  Setting setting = 0;
  for (const Algorithm& algorithm : kAlgorithms) setting |= algorithm.is_plain_sum ? bit_of(algorithm) : 0;
  return setting;
}

Setting parse_setting(const char* origin, const char* name) {
  const auto is = [&](const char* known) { return strcasecmp(known, name) == 0; };
  Setting setting = is(kPlainSums) ? plain_sums() : 0;
  std::string names = kPlainSums;
  for (const Algorithm& algorithm : kAlgorithms) {
    if (is(algorithm.name)) setting |= bit_of(algorithm);
    names += join(", ", algorithm.name);
  }
  if (!setting) fail(BS_INVALID_ARGUMENT, origin, " is \"", name, "\", but the algorithms are: ", names);
  return setting;
}

std::atomic<Setting> forced{0};

Setting current_setting() {
  if (const Setting setting = forced.load()) return setting;
  static const char* const name = std::getenv("BLOCKSPARSE_CPU_ALGORITHM");
  static const Setting preferred = name && *name ? parse_setting("BLOCKSPARSE_CPU_ALGORITHM", name) : kAny;
  return preferred;
}

Setting setting_for(const Problem& call) { return current_setting() & (call.needs_plain_sums ? plain_sums() : kAny); }

Offer cheapest_offer(const Request& request, Setting setting) {
  std::optional<Offer> best;
  for (const Algorithm& algorithm : kAlgorithms) {
    if (!(setting & bit_of(algorithm))) continue;
    if (auto offer = algorithm.offer(request); offer && (!best || offer->cycles < best->cycles)) best = offer;
  }
  if (!best) best = kAlgorithms[0].offer(request);
  if (!best) fail(BS_OUT_OF_MEMORY, "the smallest band of this layer needs over 2^31 elements of scratch");
  return *best;
}

struct ChosenPass {
  ChosenPass(const bs_plan& plan, const Problem& call, const Isa& isa, int32_t threads, Setting setting)
      : pass(cheapest_offer(Request(plan, call, isa, threads), setting).make_pass()) {}

  std::shared_ptr<const Pass> pass;
};

}  // namespace

void force_algorithm(const char* name) { forced = name ? parse_setting("the algorithm", name) : 0; }

double estimated_cycles(const bs_plan& plan, const Problem& call) {
  return cheapest_offer(Request(plan, call, current_isa(), 1), setting_for(call)).cycles;
}

std::shared_ptr<const Pass> Pass::of(const bs_plan& plan, const Problem& call, int32_t threads) {
  const Isa& isa = current_isa();
  const Setting setting = setting_for(call);
  const Cache::Key key{call.pass, call.dtype, call.layout, call.batch, static_cast<int>(isa.id), threads, setting};
  return plan.cache.get<ChosenPass>(key, plan, call, isa, threads, setting)->pass;
}

}  // namespace blocksparse::cpu
