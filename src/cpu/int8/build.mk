# The int8 kernels, compiled once for each of their own instruction sets. Included by src/Makefile.

INT8_ISAS := portable
ifneq ($(filter x86_64%,$(shell $(CXX) -dumpmachine)),)
HAS_AVX_VNNI := $(shell $(CXX) -mavxvnni -E -x c++ /dev/null >/dev/null 2>&1 && echo 1)
INT8_ISAS += avx2 $(if $(HAS_AVX_VNNI),avx_vnni) avx512_vnni
else ifneq ($(filter aarch64%,$(shell $(CXX) -dumpmachine)),)
INT8_ISAS += arm_dot
endif
INT8_FLAGS_avx2 := $(ISA_FLAGS_avx2)
INT8_FLAGS_avx_vnni := $(ISA_FLAGS_avx2) -mavxvnni
INT8_FLAGS_avx512_vnni := $(ISA_FLAGS_avx512) -mavx512vnni
INT8_FLAGS_arm_dot := -march=armv8.2-a+dotprod
INT8_BUILD := $(BUILD)/int8
INT8_CHOICE_FLAGS := $(if $(HAS_AVX_VNNI),-DBS_HAS_AVX_VNNI)
# The tests may name rules that emulate the instruction sets which this machine lacks.
include $(INT8_RULES)

INT8_OBJECTS := $(INT8_ISAS:%=$(INT8_BUILD)/%.o) $(INT8_BUILD)/choice.o
$(INT8_ISAS:%=$(INT8_BUILD)/%.o): $(INT8_BUILD)/%.o: src/cpu/int8/isa/kernels.cc src/cpu/int8/build.mk
	@mkdir -p $(@D)
	$(CXX) $(INT8_FLAGS_$*) $(CORE_FLAGS) -ffp-contract=fast -DBS_ISA=baseline -DBS_INT8_ISA=$* -DBS_INT8_$* -c $< -o $@

$(INT8_BUILD)/choice.o: src/cpu/int8/isa/choice.cc src/cpu/int8/build.mk
	@mkdir -p $(@D)
	$(CXX) $(CORE_FLAGS) $(INT8_CHOICE_FLAGS) -c $< -o $@
