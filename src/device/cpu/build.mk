LIBRARY_SOURCES += $(wildcard src/device/cpu/*.cpp src/device/cpu/*/*.cpp src/device/cpu/kernels/*/*.cpp)

# Loops with square roots and selections vectorise only without errno and traps.
$(BUILD)/obj/src/device/cpu/%: OWN_FLAGS += -fno-math-errno -fno-trapping-math -ffp-contract=fast
