.PHONY: lint-format lint-scripts lint-tidy

clang_tool = $(firstword $(foreach version,16 17 18 19 20 21,$(shell command -v $(1)-$(version))))
CLANG_FORMAT ?= $(call clang_tool,clang-format)
CLANG_TIDY ?= $(call clang_tool,clang-tidy)
FORMATTED = $(shell find include src tests -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')
# The pieces of gpu-check.sh share its variables, so they are checked as parts of it.
SHELL_SCRIPTS = .ci/run $(shell find scripts -name '*.sh' -not -path 'scripts/gpu_check/*') $(wildcard jobs/*.sbatch)
TIDIED ?= $(sort $(SOURCES) $(wildcard src/device/cuda/without_*.cpp src/device/cuda/*/without_*.cpp tests/fuzz/*.cpp tests/system/*.cpp tests/release/*.cpp))

lint: ## Run clang-format, clang-tidy, shellcheck, ruff and mypy
	@$(SETUP) build cuda test lint
	@$(MAKE) --keep-going --output-sync lint-format lint-scripts lint-tidy
	@echo "lint: no findings"

format: ## Format the C++, CUDA and Python files in place
	@$(SETUP) lint
	@$(MAKE) format-files

.PHONY: format-files
format-files:
	@$(CLANG_FORMAT) -i $(FORMATTED)
	@$(PYTHON) -m ruff check --quiet --select I --fix scripts tests
	@$(PYTHON) -m ruff format scripts tests

lint-format:
	@$(CLANG_FORMAT) --dry-run --Werror $(FORMATTED)

lint-scripts: ## Run only shellcheck, ruff and mypy
	@shellcheck --external-sources --check-sourced $(SHELL_SCRIPTS)
	@$(PYTHON) -m ruff check scripts tests
	@$(PYTHON) -m ruff format --check scripts tests
	@$(PYTHON) -m mypy --cache-dir $(BUILD)/mypy

# A file is checked again when its object has been rebuilt, and so whenever one of its headers or flags has changed.
tidy_objects = $(call objects,$(filter $(SOURCES),$(TIDIED))) $(patsubst %,$(BUILD)/obj/%.o,$(filter-out $(SOURCES),$(TIDIED)))
lint-tidy: $(tidy_objects) $(tidy_objects:.o=.tidy) ## Run only clang-tidy; TIDIED=FILE chooses a file, or its batch

# A batch looks for its settings in the folders above it, as its sources do.
TIDY_SETTINGS := $(addprefix $(BUILD)/batches/,.clang-tidy tests/.clang-tidy)
$(TIDY_SETTINGS): $(BUILD)/batches/%: %
	@install -D -m 644 $< $@

$(BUILD)/obj/%.tidy: % $(BUILD)/obj/%.o $(TIDY_SETTINGS)
	@echo "TIDY $<"
	@xargs -d '\n' -a $(@:.tidy=.flags) $(CLANG_TIDY) --quiet $< -- -w -fno-caret-diagnostics
	@touch $@
