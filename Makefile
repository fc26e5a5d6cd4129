# `make help` lists the targets and the settings.
BUILD ?= build
TESSERA_CACHE ?= $(HOME)/.cache/tessera
CUDNN_FRONTEND ?= $(TESSERA_CACHE)/cudnn-frontend-1.23.0/include
CUTLASS ?= $(TESSERA_CACHE)/cutlass-4.2.0.0/include
PYTHON := $(TESSERA_CACHE)/python/bin/python

# A -j on the command line wins, and a nested make shares its parent's jobs.
MAKEFLAGS += $(if $(filter 0,$(MAKELEVEL)),-j$(shell nproc)) --no-builtin-rules --no-print-directory
.DELETE_ON_ERROR:

# What scripts/setup.sh takes from conda-forge comes before the system's.
export PATH := $(CURDIR)/deps/bin:$(PATH)
export PKG_CONFIG_PATH := $(CURDIR)/deps/lib/pkgconfig:$(CURDIR)/deps/share/pkgconfig$(if $(PKG_CONFIG_PATH),:$(PKG_CONFIG_PATH))
ifeq ($(origin CXX),default)
# Ubuntu 22.04's default compiler is too old.
CXX := $(or $(abspath $(wildcard deps/bin/g++)),$(if $(filter 11,$(shell g++ -dumpversion 2>/dev/null)),g++-12,g++))
endif
LAUNCHER ?= $(shell command -v ccache)

# $(shell) does not see exported variables before make 4.4.
pkg_config = $(shell PATH="$(PATH)" PKG_CONFIG_PATH="$(PKG_CONFIG_PATH)" pkg-config $(1) 2>/dev/null)
first_package = $(firstword $(foreach name,$(1),$(if $(call pkg_config,--modversion $(name)),$(name))))
# MPI is that of the mpicc on the path, unless MPI gives its name in pkg-config.
MPICC ?= mpicc
MPI_COMMAND := $(if $(MPI),,$(shell PATH="$(PATH)" $(MPICC) -show 2>/dev/null))
MPI_FLAGS := $(wordlist 2,$(words $(MPI_COMMAND)),$(MPI_COMMAND))
# A module's HDF5 comes before Debian's, whose plain `hdf5` may be built for another MPI.
HDF5 ?= $(if $(wildcard $(addsuffix /hdf5.pc,$(subst :, ,$(PKG_CONFIG_PATH)))),hdf5,hdf5-serial \
  $(if $(findstring mpich,$(MPI) $(MPI_FLAGS)),hdf5-mpich,hdf5-openmpi) hdf5)
# Sites often build these two without a pkg-config file. They are then left to the compiler's search paths.
MPI_PACKAGE := $(call first_package,$(MPI))
HDF5_PACKAGE := $(call first_package,$(HDF5))
PACKAGES := $(MPI_PACKAGE) $(HDF5_PACKAGE) fmt libxxhash cbc osi-clp coinutils

ifneq ($(SANITIZE),)
CXXFLAGS ?= -Og -g1 -D_GLIBCXX_ASSERTIONS
SANITIZERS := -fsanitize=address,undefined,float-cast-overflow
endif
CXXFLAGS ?= -O2
WARNINGS := -Wall -Wextra -Wshadow -Wno-missing-field-initializers $(if $(WERROR),-Werror)
# Without the second, fmt 12 leaves fmt::format out of <fmt/core.h>.
DEFINES := -DOMPI_SKIP_MPICXX -DMPICH_SKIP_MPICXX -DFMT_DEPRECATED_HEAVY_CORE
INCLUDES := -Iinclude $(DEFINES) $(patsubst -I%,-isystem %,$(filter -I%,$(MPI_FLAGS)) $(call pkg_config,--cflags $(PACKAGES)))
# OWN_FLAGS is for some objects only. Unlike additions to CXXFLAGS, it survives a CXXFLAGS on the command line.
COMPILE = -std=c++20 -fopenmp $(WARNINGS) $(INCLUDES) $(CPPFLAGS) $(CXXFLAGS) $(SANITIZERS) $(OWN_FLAGS)
LIBRARIES := $(call pkg_config,--libs $(PACKAGES)) $(if $(HDF5_PACKAGE),,-lhdf5) \
  $(or $(filter-out -I%,$(MPI_FLAGS)),$(if $(MPI_PACKAGE),,-lmpi)) -ldnnl -lboost_program_options -ldl
SETUP = CXX='$(CXX)' CPPFLAGS='$(CPPFLAGS)' MPI='$(MPI)' MPICC='$(MPICC)' HDF5='$(HDF5)' NVCC='$(NVCC)' CUDA='$(CUDA)' \
  TESSERA_CACHE='$(TESSERA_CACHE)' scripts/setup.sh

.PHONY: all clean help FORCE
all: $(BUILD)/bin/tessera ## Build build/bin/tessera; installs nothing

LIBRARY_SOURCES := $(filter-out src/cli/%,$(wildcard src/*/*.cpp)) $(filter-out src/cli/% src/device/%,$(wildcard src/*/*/*.cpp src/*/*/*/*.cpp))
CLI_SOURCES := $(wildcard src/cli/*.cpp src/cli/*/*.cpp)
UNIT_SOURCES := $(wildcard tests/unit/*.cpp tests/unit/*/*.cpp)
EXTRA_OBJECTS :=
RECORDED_FLAGS = $(CXX) $(COMPILE)
# Each back end adds its own sources and rules.
include $(wildcard src/device/*/build.mk)

objects = $(patsubst %,$(BUILD)/obj/%.o,$(1))
include scripts/make/batches.mk
ALL_OBJECTS := $(call objects,$(LIBRARY_SOURCES) $(CLI_SOURCES) $(UNIT_SOURCES)) $(EXTRA_OBJECTS)

# With --git-dir, a copy of the sources that lies inside another repository does not take that one's commit.
COMMIT ?= $(or $(shell git --git-dir=.git describe --always --dirty --abbrev=12 --exclude='*' 2>/dev/null),unknown)
DESCRIPTION := -DTESSERA_COMMIT='"$(COMMIT)"' \
  $(if $(cuda_obstacle),,$(cuda_includes) -DTESSERA_CUDA_ARCHITECTURES='"$(CUDA_ARCHITECTURES:%=sm_%)"') \
  $(if $(filter %/attention_graph.cpp,$(LIBRARY_SOURCES)),-isystem $(CUDNN_FRONTEND) -DTESSERA_CUDNN_FRONTEND) \
  $(if $(cutlass_object),-isystem $(CUTLASS) -DTESSERA_CUTLASS)
$(call objects,src/cli/build_description.cpp): OWN_FLAGS += $(DESCRIPTION)
$(call objects,src/cli/build_description.cpp): $(BUILD)/records/description

# A record is rewritten only when its text changes, so what depends on it follows flags and lists of files.
record_compile := $(RECORDED_FLAGS)
record_description := $(DESCRIPTION)
record_library := $(LIBRARY_SOURCES) $(EXTRA_OBJECTS)
record_tessera := $(LDFLAGS) $(LIBRARIES) $(CLI_SOURCES)
record_tessera-cpu := $(record_tessera)
record_nvcc := $(NVCC) $(NVCC_FLAGS)
record_unit-tests := $(LDFLAGS) $(LIBRARIES) $(UNIT_SOURCES)
$(addprefix $(BUILD)/records/,compile description library nvcc tessera tessera-cpu unit-tests): FORCE | $(BUILD)/records
	@printf '%s\n' $(record_$(@F)) >$@.new
	@cmp -s $@.new $@ || mv $@.new $@

$(BUILD)/records: FORCE
	@$(SETUP) --check build
	@mkdir -p $@

$(ALL_OBJECTS): $(BUILD)/records/compile

# The .flags file tells clang-tidy how the object was compiled.
$(BUILD)/obj/%.cpp.o: %.cpp
	@mkdir -p $(@D)
	@echo "CXX $<"
	@printf '%s\n' $(COMPILE) >$(@:.o=.flags)
	@$(LAUNCHER) $(CXX) $(COMPILE) -MMD -MP -c $< -o $@

# Nothing in these folders loops over a step's work or a tensor's elements, and -O1 compiles them a third faster.
COLD_FOLDERS := cli deck graph measure models optim planner/file report rundir selftest/cases train
ifeq ($(CXXFLAGS),-O2)
$(addprefix $(BUILD)/obj/src/,$(addsuffix /%,$(COLD_FOLDERS))): OWN_FLAGS += -O1
endif

CATCH2_INCLUDES := $(patsubst -I%,-isystem %,$(call pkg_config,--cflags catch2))
$(BUILD)/obj/tests/%: OWN_FLAGS += -O0 -Itests/unit -Isrc $(CATCH2_INCLUDES)

# The op harness runs each op some thousand times.
$(BUILD)/obj/tests/unit/ops/UnifiedSource.cpp.o: OWN_FLAGS += -O1

$(BUILD)/libtessera.a: $(call objects,$(LIBRARY_SOURCES)) $(EXTRA_OBJECTS) $(BUILD)/records/library
	@rm -f $@ && $(AR) qcs $@ $(filter %.o,$^)

$(BUILD)/bin/tessera $(BUILD)/bin/tessera-cpu: $(call objects,$(CLI_SOURCES))
$(BUILD)/bin/unit-tests: $(call objects,$(UNIT_SOURCES))
$(BUILD)/bin/unit-tests: LIBRARIES += $(call pkg_config,--libs catch2)
$(addprefix $(BUILD)/bin/,tessera tessera-cpu unit-tests): $(BUILD)/bin/%: $(BUILD)/libtessera.a $(BUILD)/records/%
	@mkdir -p $(@D)
	@echo "LINK $@"
	@$(CXX) -fopenmp $(SANITIZERS) $(LDFLAGS) $(filter %.o,$^) $(BUILD)/libtessera.a $(LIBRARIES) -o $@

TASKS := install test-sanitized
include $(addprefix scripts/make/,tasks.mk lint.mk fuzz.mk)

PREFIX ?= $(HOME)/.local
install: export PREFIX := $(PREFIX)
install: ## Put the executable, the examples and the manual under PREFIX, by default ~/.local
# sudo hides the user's modules and nvcc, so a build under it would be another one.
ifeq ($(findstring make,$(SUDO_COMMAND)),)
	@$(SETUP) build cuda
	@$(MAKE) all
endif
	@scripts/install.sh $(BUILD)/bin/tessera "$$PREFIX"

# Open MPI does not free all that it allocates, and some tests preload a library of their own, or fault on purpose.
# Keeping each allocation's whole stack would take most of the time.
test-sanitized: export ASAN_OPTIONS ?= detect_leaks=0:verify_asan_link_order=0:handle_segv=0:malloc_context_size=2
test-sanitized: export UBSAN_OPTIONS ?= halt_on_error=1:print_stacktrace=1
# Open MPI and UCX patch the memory calls in place, and overwrite ASan's code there.
test-sanitized: export OMPI_MCA_memory := ^patcher
test-sanitized: export UCX_MEM_EVENTS := no
test-sanitized: ## Run `make test` under AddressSanitizer and UndefinedBehaviorSanitizer
	@$(MAKE) test BUILD=$(BUILD)/sanitized SANITIZE=1 CUDA=no

clean: ## Remove the build folder
	rm -rf $(BUILD)

help: ## Show this list
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile scripts/make/*.mk | sort | expand -t 15
	@echo
	@echo "Settings: BUILD=DIR CXX CXXFLAGS CPPFLAGS LDFLAGS WERROR=1, and more in docs/guide/install.md."
	@echo "ARGS goes to pytest, the benchmark or the demo's run."

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
