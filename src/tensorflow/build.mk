# The TensorFlow glue, a library of its own beside the core. Included by src/Makefile.

TENSORFLOW_LIBRARY := $(OUT)/libblocksparse_tensorflow.so
TENSORFLOW_BUILD := $(BUILD)/tensorflow
TENSORFLOW_OBJECTS := $(patsubst src/%.cc,$(BUILD)/%.o,$(call sources,src/tensorflow src/xla,*.cc))
# Its headers are the slowest of the build, so it starts first. It runs only while XLA compiles.
XLA_KERNEL := $(filter %/xla_kernel.o,$(TENSORFLOW_OBJECTS))

.PHONY: tensorflow tensorflow-changed
tensorflow: $(TENSORFLOW_LIBRARY) $(OUT)/tensorflow_version.txt

$(TENSORFLOW_BUILD)/installation: tensorflow-changed
	@$(PYTHON) src/tensorflow/configure.py $(@D)

# XLA exports classes of its own under the names of its header-only FFI's.
$(filter %handlers.o,$(TENSORFLOW_OBJECTS)): OWN_FLAGS := -fvisibility=hidden
$(XLA_KERNEL): OWN_FLAGS := -O1
# The default linker takes many times as long to read TensorFlow's symbols.
TENSORFLOW_LINKER := $(if $(shell command -v ld.gold),-fuse-ld=gold)

$(TENSORFLOW_OBJECTS): $(BUILD)/%.o: src/%.cc $(TENSORFLOW_BUILD)/installation src/tensorflow/build.mk
	@mkdir -p $(@D)
	$(CXX) $(COMMON_FLAGS) -fvisibility-inlines-hidden $(OWN_FLAGS) @$(TENSORFLOW_BUILD)/compile.flags -c $< -o $@

# Only the core's interface matters to the link, and the objects already depend on its header.
$(TENSORFLOW_LIBRARY): $(XLA_KERNEL) $(TENSORFLOW_OBJECTS) | $(CORE_LIBRARY)
	$(CXX) -shared -pthread $(TENSORFLOW_LINKER) $(SANITIZE) $(LDFLAGS) $^ $(CORE_LIBRARY) -o $@ \
	    @$(TENSORFLOW_BUILD)/link.flags -Wl,-rpath,'$$ORIGIN',--no-undefined

# Read before the library is loaded, when a mismatch would be no more than an undefined symbol.
$(OUT)/tensorflow_version.txt: $(TENSORFLOW_LIBRARY)
	cp $(TENSORFLOW_BUILD)/version $@

-include $(TENSORFLOW_OBJECTS:.o=.d)
