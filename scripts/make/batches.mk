# A batch is one translation unit that includes a folder's sources, so that their headers are parsed and their templates
# instantiated once. That takes less than half the time, and asks that private names differ within a folder.
BATCH ?= yes

# These have flags or macros of their own, or inner loops whose inlining must not depend on their neighbours.
ALONE += src/cli/build_description.cpp src/device/cpu/kernels/% src/device/cpu/onednn/% src/device/cpu/tiles/% \
  tests/unit/main.cpp $(addprefix tests/unit/cuda/,attention_graph_test.cpp emulated_device.cpp emulator.cpp \
  fp8_conversion_test.cpp)
# These use a private name that a neighbour uses too.
ALONE += src/device/cuda/% src/device/reference/grouped_norms.cpp src/report/pipeline_chart.cpp \
  tests/unit/data/token_% tests/unit/ops/ops_test.cpp

# Clang's analyser enters included sources only from a file of this name.
batch_name := UnifiedSource.cpp
in_batches = $(filter $(ALONE),$(1)) $(addsuffix $(batch_name),$(sort $(dir $(filter-out $(ALONE),$(1)))))
SOURCES := $(LIBRARY_SOURCES) $(CLI_SOURCES) $(UNIT_SOURCES)
members_of = $(strip $(foreach file,$(filter-out $(ALONE),$(SOURCES)),$(if $(filter $(1),$(dir $(file))),$(file))))

ifeq ($(BATCH),yes)
objects = $(patsubst %,$(BUILD)/obj/%.o,$(call in_batches,$(1)))
endif
RECORDED_FLAGS += BATCH=$(BATCH)

vpath %/$(batch_name) $(BUILD)/batches
BATCHES := $(addprefix $(BUILD)/batches/,$(filter %/$(batch_name),$(call in_batches,$(SOURCES))))
$(BATCHES): $(BUILD)/batches/%$(batch_name): FORCE
	@mkdir -p $(@D)
	@printf '#include "%s"  // NOLINT(bugprone-suspicious-include)\n' $(call members_of,$*) >$@.new
	@cmp -s $@.new $@ || mv $@.new $@

# To g++ an included source is a header, where a class should have no member of a private type.
$(BUILD)/obj/%/$(batch_name).o: OWN_FLAGS += -iquote . -Wno-subobject-linkage
