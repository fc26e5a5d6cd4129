# Targets that install what they lack and then work. They build in a nested make, which finds the new libraries.
TASKS += demo test test-unit test-system test-interop test-release bench bench-layouts bench-plan bench-save bench-window bench-context bundle lint format
.PHONY: $(TASKS)
# Two tasks on one command line must not install or build at the same time. The nested makes stay parallel.
ifneq ($(filter $(TASKS) clean,$(MAKECMDGOALS)),)
.NOTPARALLEL:
endif

BUNDLE := $(BUILD)/tessera-bundle.tar.gz
PYTEST := TESSERA=$(abspath $(BUILD))/bin/tessera $(PYTHON) -m pytest -q
# A file's tests share their reference runs, so they stay with one worker.
SYSTEM_TESTS = $(PYTEST) --numprocesses=auto --maxprocesses=8 --dist=loadfile tests/system $(ARGS)
MPIRUN := mpirun --allow-run-as-root --oversubscribe --bind-to none

# The CUDA back end is a quarter of the build, so a demo on the CPU runs before it is compiled.
DEMO_BEFORE_CUDA := $(if $(cuda_obstacle)$(findstring cuda,$(ARGS))$(wildcard $(BUILD)/bin/tessera),,yes)
DEMO := $(BUILD)/bin/tessera$(if $(DEMO_BEFORE_CUDA),-cpu)

demo: ## Train a small Llama on this repository's text, on two ranks
	@$(SETUP) build cuda
	@$(MAKE) run-demo

# In a make of its own, which finds what the set-up has installed.
.PHONY: run-demo
run-demo:
	@$(MAKE) $(DEMO) $(if $(DEMO_BEFORE_CUDA),CUDA=no)
	@rm -rf $(BUILD)/demo
	$(MPIRUN) -n 2 $(DEMO) train inputs/demo.ini run.directory=$(BUILD)/demo $(ARGS)
ifneq ($(DEMO_BEFORE_CUDA),)
	@echo "The demo is done. Now building $(BUILD)/bin/tessera, with the CUDA back end."
	@rm $(DEMO) && $(MAKE) all
endif

test: ## Run the unit tests and the system tests
	@$(SETUP) build cuda test
	@$(MAKE) all $(BUILD)/bin/unit-tests
	@status=0; $(BUILD)/bin/unit-tests || status=1; $(SYSTEM_TESTS) || status=1; exit $$status

test-unit: ## Run only the unit tests; ARGS goes to Catch2
	@$(SETUP) build cuda test
	@$(MAKE) $(BUILD)/bin/unit-tests
	@$(BUILD)/bin/unit-tests $(ARGS)

test-system: ## Run only the tests of the executable
	@$(SETUP) build cuda test
	@$(MAKE) all $(BUILD)/bin/unit-tests
	@$(SYSTEM_TESTS)

test-interop: ## Compare with PyTorch and transformers, and run the manual's commands
	@$(SETUP) build cuda interop
	@$(MAKE) all
	@$(PYTEST) tests/interop $(ARGS)

test-release: bundle ## Run the long tests, and the bundle's checks in a bare root file system; needs root
	@$(SETUP) test release
	@$(MAKE) $(BUILD)/bin/unit-tests
	@$(PYTEST) tests/release $(ARGS)
	@TESSERA_CACHE=$(TESSERA_CACHE) scripts/bundle/test-bare.sh $(BUNDLE)
	@$(BUILD)/bin/unit-tests '[at-length]'

bench: ## Time training beside PyTorch
	@$(SETUP) build cuda interop bench
	@$(MAKE) all
	@$(PYTHON) scripts/bench.py $(ARGS) --tessera $(BUILD)/bin/tessera

bench-layouts: ## Measure a pipeline's idle time, and resident memory under a pipeline and offload
	@$(SETUP) build cuda
	@$(MAKE) all
	@PYTHONPATH=scripts python3 -m benchmarks.layouts $(ARGS) --tessera $(BUILD)/bin/tessera

bench-window: ## Time attention with a window, from 2,048 to 16,384 positions
	@$(SETUP) build cuda
	@$(MAKE) all
	@PYTHONPATH=scripts python3 -m benchmarks.window $(ARGS) --tessera $(BUILD)/bin/tessera

bench-context: ## Measure memory and speed when ranks share one long sequence or one large field
	@$(SETUP) build cuda test
	@$(MAKE) all
	@PYTHONPATH=scripts $(PYTHON) -m benchmarks.context $(ARGS) --tessera $(BUILD)/bin/tessera

bench-plan: ## Compare predicted time and memory with measured, and time the planner
	@$(SETUP) build cuda test
	@$(MAKE) all
	@$(PYTHON) scripts/bench_plan.py $(ARGS) --tessera $(BUILD)/bin/tessera

bench-save: ## Time a checkpoint of 1.5 GB beside dd, and in the background
	@$(SETUP) build cuda
	@$(MAKE) all
	@PYTHONPATH=scripts python3 -m benchmarks.save --folder $(BUILD) $(ARGS) --tessera $(BUILD)/bin/tessera

bundle: ## Pack build/tessera-bundle.tar.gz, for nodes that have nothing installed
	@$(SETUP) build cuda bundle
	@$(MAKE) all
	@scripts/bundle/pack.sh $(BUILD)/bin/tessera $(BUNDLE)
