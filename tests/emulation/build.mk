# Rules for src/cpu/int8/build.mk that compile every int8 instruction set for this machine, through SIMDe.

INT8_ISAS := portable avx2 avx_vnni avx512_vnni arm_dot
INT8_BUILD := $(BUILD)/int8-emulated
INT8_CHOICE_FLAGS := -DBS_EMULATES_INT8
emulated = -Itests/emulation -Wno-psabi -DBS_VECTOR_BYTES=$(1) -DBS_REGISTERS=$(2)
INT8_FLAGS_avx2 := $(call emulated,32,16)
INT8_FLAGS_avx_vnni := $(call emulated,32,16)
INT8_FLAGS_avx512_vnni := $(call emulated,64,32)
INT8_FLAGS_arm_dot := $(call emulated,16,32)
