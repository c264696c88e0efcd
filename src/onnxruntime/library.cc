// The one function that the runtime looks for in an operator library.
#include "onnxruntime/operator.h"

using namespace blocksparse::ort;

namespace {

// It must outlive every session, and all of them share it.
OrtCustomOpDomain* make_domain() {
  OrtCustomOpDomain* domain;
  check(api.CreateCustomOpDomain("ai.blocksparse", &domain));
  Registration::add_all_to(domain);
  return domain;
}

OrtStatus* refuse_old_runtime(const ApiBase& base) {
  char message[128];
  std::snprintf(message, sizeof message, "blocksparse needs ONNX Runtime 1.%u or later, got %s", kApiVersion,
                base.GetVersionString());
  // CreateStatus has the first slot in every version.
  return (*reinterpret_cast<const decltype(api.CreateStatus)*>(base.GetApi(1)))(kFail, message);
}

}  // namespace

extern "C" BS_API OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const ApiBase* base) {
  const OrtApi* table = base->GetApi(kApiVersion);
  if (!table) return refuse_old_runtime(*base);
  static const OrtApi* const bound = (bind_api(table), table);
  return as_status("blocksparse: ", [&] {
    blocksparse::require(table == bound,
                         "this process has two copies of ONNX Runtime, and the library serves the first",
                         "; give the second a copy of the library under another name");
    static OrtCustomOpDomain* const domain = make_domain();
    check(api.AddCustomOpDomain(options, domain));
  });
}
