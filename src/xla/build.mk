# The XLA handlers as a library for JAX. Included by src/Makefile. TensorFlow's ops link a copy of their own, since an
# XLA refuses handlers that were compiled with newer headers than its own.

JAX_LIBRARY := $(OUT)/libblocksparse_jax.so
JAX_HEADERS := $(shell $(PYTHON) -c "import importlib.util as u; s = u.find_spec('jaxlib'); s and print(s.submodule_search_locations[0] + '/include')")
JAX_OBJECTS := $(patsubst src/xla/%.cc,$(BUILD)/jax/%.o,$(call sources,src/xla,*.cc))

.PHONY: jax
jax: $(JAX_LIBRARY)

# -MD, so that another jaxlib's headers rebuild them.
$(JAX_OBJECTS): $(BUILD)/jax/%.o: src/xla/%.cc src/xla/build.mk
	$(if $(JAX_HEADERS),,$(error building for JAX needs jaxlib: $(PYTHON) -m pip install jax))
	@mkdir -p $(@D)
	$(CXX) $(filter-out -MMD,$(COMMON_FLAGS)) -MD -O1 -fvisibility=hidden -isystem "$(JAX_HEADERS)" -c $< -o $@

$(JAX_LIBRARY): $(JAX_OBJECTS) | $(CORE_LIBRARY)
	$(CXX) -shared -pthread $(SANITIZE) $(LDFLAGS) $^ $(CORE_LIBRARY) -o $@ -Wl,-rpath,'$$ORIGIN',--no-undefined

-include $(JAX_OBJECTS:.o=.d)
