# The TensorFlow glue, a library of its own beside the core. Included by src/Makefile.

TENSORFLOW_LIBRARY := $(OUT)/libblocksparse_tensorflow.so
TENSORFLOW_BUILD := $(BUILD)/tensorflow
TENSORFLOW_OBJECTS := $(patsubst src/%.cc,$(BUILD)/%.o,$(wildcard src/tensorflow/*.cc))

.PHONY: tensorflow tensorflow-changed
tensorflow: $(TENSORFLOW_LIBRARY) $(OUT)/tensorflow_version.txt

$(TENSORFLOW_BUILD)/installation: tensorflow-changed
	@$(PYTHON) src/tensorflow/configure.py $(@D)

$(TENSORFLOW_OBJECTS): $(BUILD)/%.o: src/%.cc $(TENSORFLOW_BUILD)/installation src/tensorflow/build.mk
	$(CXX) $(COMMON_FLAGS) -fvisibility-inlines-hidden @$(TENSORFLOW_BUILD)/compile.flags -c $< -o $@

# Only the core's interface matters to the link, and the objects already depend on its header.
$(TENSORFLOW_LIBRARY): $(TENSORFLOW_OBJECTS) | $(CORE_LIBRARY)
	$(CXX) -shared -pthread $(SANITIZE) $(LDFLAGS) $^ $(CORE_LIBRARY) @$(TENSORFLOW_BUILD)/link.flags -o $@ \
	    -Wl,-rpath,'$$ORIGIN',--no-undefined

# Read before the library is loaded, when a mismatch would be no more than an undefined symbol.
$(OUT)/tensorflow_version.txt: $(TENSORFLOW_LIBRARY)
	cp $(TENSORFLOW_BUILD)/version $@

-include $(TENSORFLOW_OBJECTS:.o=.d)
