# The operator library for ONNX Runtime. Included by src/Makefile. It needs no header or library of the runtime's, so it
# is built wherever the core is.

ONNXRUNTIME_LIBRARY := $(OUT)/libblocksparse_onnxruntime.so
ONNXRUNTIME_OBJECTS := $(patsubst src/%.cc,$(BUILD)/%.o,$(call sources,src/onnxruntime,*.cc))

.PHONY: onnxruntime
onnxruntime: $(ONNXRUNTIME_LIBRARY)
objects: $(ONNXRUNTIME_OBJECTS)

$(ONNXRUNTIME_OBJECTS): $(BUILD)/%.o: src/%.cc src/onnxruntime/build.mk
	@mkdir -p $(@D)
	$(CXX) $(CORE_FLAGS) $(if $(SANITIZE),-Og,-O1) -c $< -o $@

# The runtime closes the library with each session's options. It stays loaded, since all sessions share its domain.
$(ONNXRUNTIME_LIBRARY): $(ONNXRUNTIME_OBJECTS) src/onnxruntime/exports.map | $(CORE_LIBRARY)
	$(CXX) -shared -pthread $(SANITIZE) $(LDFLAGS) $(ONNXRUNTIME_OBJECTS) $(CORE_LIBRARY) -o $@ \
	    -Wl,-rpath,'$$ORIGIN',--version-script=src/onnxruntime/exports.map -z nodelete $(if $(SANITIZE),,-z defs)

-include $(ONNXRUNTIME_OBJECTS:.o=.d)
