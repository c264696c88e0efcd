# The TensorFlow glue, a library of its own beside the core. Included by src/Makefile.

TENSORFLOW_LIBRARY := $(OUT)/libblocksparse_tensorflow.so
TENSORFLOW_BUILD := $(BUILD)/tensorflow
# Reading TensorFlow's headers takes far longer than compiling the glue, so all of it is one translation unit.
TENSORFLOW_SOURCES := $(call sources,src/tensorflow,*.cc)
GLUE_OBJECT := $(TENSORFLOW_BUILD)/glue.o
XLA_OBJECTS := $(patsubst src/%.cc,$(BUILD)/%.o,$(call sources,src/xla,*.cc))
TENSORFLOW_OBJECTS := $(GLUE_OBJECT) $(XLA_OBJECTS)

.PHONY: tensorflow tensorflow-changed
tensorflow: $(TENSORFLOW_LIBRARY) $(OUT)/tensorflow_version.txt

$(TENSORFLOW_BUILD)/installation: tensorflow-changed
	@$(PYTHON) src/tensorflow/configure.py $(@D)

# The default linker takes many times as long to read TensorFlow's symbols.
TENSORFLOW_LINKER := $(if $(shell command -v ld.gold),-fuse-ld=gold)

# The glue only translates, so it gains nothing from more optimisation.
TENSORFLOW_FLAGS := $(COMMON_FLAGS) -O1 -fvisibility-inlines-hidden @$(TENSORFLOW_BUILD)/compile.flags

$(GLUE_OBJECT): $(TENSORFLOW_SOURCES) $(TENSORFLOW_BUILD)/installation src/tensorflow/build.mk
	@printf '#include "%s"\n' $(TENSORFLOW_SOURCES:src/%=%) > $(@:.o=.cc)
	$(CXX) $(TENSORFLOW_FLAGS) -c $(@:.o=.cc) -o $@

# Hidden, since XLA exports classes of its own under the names of its header-only FFI's.
$(XLA_OBJECTS): $(BUILD)/%.o: src/%.cc $(TENSORFLOW_BUILD)/installation src/tensorflow/build.mk
	@mkdir -p $(@D)
	$(CXX) $(TENSORFLOW_FLAGS) -fvisibility=hidden -c $< -o $@

# Only the core's interface matters to the link, and the objects already depend on its header.
$(TENSORFLOW_LIBRARY): $(TENSORFLOW_OBJECTS) | $(CORE_LIBRARY)
	$(CXX) -shared -pthread $(TENSORFLOW_LINKER) $(SANITIZE) $(LDFLAGS) $^ $(CORE_LIBRARY) -o $@ \
	    @$(TENSORFLOW_BUILD)/link.flags -Wl,-rpath,'$$ORIGIN',--no-undefined

# Read before the library is loaded, when a mismatch would be no more than an undefined symbol.
$(OUT)/tensorflow_version.txt: $(TENSORFLOW_LIBRARY)
	cp $(TENSORFLOW_BUILD)/version $@

-include $(TENSORFLOW_OBJECTS:.o=.d)
