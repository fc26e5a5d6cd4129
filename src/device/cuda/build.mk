# The CUDA back end is built where nvcc and the cuBLAS, cuDNN and NCCL headers are found, unless CUDA=no.
NVCC ?= $(firstword $(wildcard $(CUDA_HOME)/bin/nvcc) $(shell command -v nvcc))
# A driver cannot compile the PTX of a newer toolkit, so Blackwell gets native code where nvcc knows it.
ifeq ($(origin CUDA_ARCHITECTURES),undefined)
CUDA_ARCHITECTURES := 80 90 $(filter 100 120,$(sort $(subst sm_,,$(if $(NVCC),$(shell $(NVCC) --list-gpu-code 2>/dev/null)))))
endif
cuda_folder := src/device/cuda
cuda_root := $(if $(NVCC),$(abspath $(dir $(realpath $(shell command -v $(NVCC))))..))
# Debian's toolkit is in /usr, whose place in the search order must not change.
cuda_includes := $(addprefix -isystem ,$(filter-out /usr/include,$(wildcard $(cuda_root)/include $(cuda_root)/targets/*/include)))
lacks_header = $(shell $(CXX) $(CPPFLAGS) $(cuda_includes) -M -xc++ -include $(1) /dev/null >/dev/null 2>&1 || echo $(1))
# Arguments: a header, a condition on its macros, and what to say unless that holds.
unless = $(shell printf '\043if !($(2))\n\043error\n\043endif\n' | $(CXX) $(CPPFLAGS) $(cuda_includes) -M -xc++ -include $(1) - >/dev/null 2>&1 || echo $(3))

ifeq ($(CUDA),no)
cuda_obstacle := CUDA=no
else ifeq ($(NVCC),)
cuda_obstacle := nvcc is neither on PATH nor under CUDA_HOME
else
cuda_obstacle := $(addprefix missing ,$(foreach header,cublasLt.h cudnn_version.h nccl.h,$(call lacks_header,$(header))))
cuda_obstacle := $(or $(cuda_obstacle),$(call unless,cuda_runtime_api.h,CUDART_VERSION >= 12040,CUDA is older than 12.4),$\
  $(call unless,cudnn_version.h,CUDNN_MAJOR >= 9,cuDNN is older than 9))
endif

# These call none of NVIDIA's libraries, so every build tests them.
LIBRARY_SOURCES += $(addprefix $(cuda_folder)/,gpu_choice.cpp shared_library.cpp attention/attention_blocks.cpp \
  attention/attention_slices.cpp attention/documents.cpp cublas/gemm.cpp cublas/gemm_admission.cpp cudnn/window_call.cpp)
cuda_graph_test := tests/unit/cuda/attention_graph_test.cpp
cuda_tests := $(cuda_graph_test) tests/unit/cuda/fp8_conversion_test.cpp
# Unoptimised, the emulated kernels would take minutes.
$(addprefix $(BUILD)/obj/tests/unit/cuda/,emulator.cpp.o emulated_device.cpp.o): OWN_FLAGS += -O1

ifneq ($(cuda_obstacle),)
cuda_notice := Building for the CPU only ($(cuda_obstacle))
LIBRARY_SOURCES += $(cuda_folder)/without_cuda.cpp
UNIT_SOURCES := $(filter-out $(cuda_tests),$(UNIT_SOURCES))
else
LIBRARY_SOURCES += $(addprefix $(cuda_folder)/,cuda_device.cpp nccl_communicator.cpp open_cuda_device.cpp runtime.cpp \
  trial.cpp cutlass/gated_products.cpp \
  attention/fused_attention.cpp attention/ragged_trial.cpp cublas/blas.cpp cublas/gemm_tuner.cpp cudnn/cudnn_library.cpp cudnn/cudnn_windows.cpp)
EXTRA_OBJECTS += $(BUILD)/obj/$(cuda_folder)/launcher.cu.o
# The runtime is static and the other libraries are loaded on first use, so the executable starts without any of them.
LIBRARIES += $(addprefix -L,$(dir $(firstword $(wildcard $(addsuffix /libcudart_static.a,$(addprefix $(cuda_root)/,lib64 lib targets/*/lib)))))) -lcudart_static -lrt
$(BUILD)/obj/$(cuda_folder)/% $(cuda_tests:%=$(BUILD)/obj/%.o): INCLUDES += $(cuda_includes)

ifneq ($(wildcard $(CUDNN_FRONTEND)/cudnn_frontend.h),)
LIBRARY_SOURCES += $(cuda_folder)/attention/attention_graph.cpp
$(BUILD)/obj/$(cuda_folder)/attention/attention_graph.cpp.o: OWN_FLAGS += -O1 -isystem $(CUDNN_FRONTEND) \
  -DNV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING -DCUDNN_FRONTEND_SKIP_JSON_LIB
else
cuda_notice := Building without fused attention (no cudnn_frontend.h in CUDNN_FRONTEND=$(CUDNN_FRONTEND))
LIBRARY_SOURCES += $(cuda_folder)/attention/without_cudnn_frontend.cpp
UNIT_SOURCES := $(filter-out $(cuda_graph_test),$(UNIT_SOURCES))
endif

# Its kernels use instructions that only Hopper has.
cutlass_object := $(if $(and $(filter 90,$(CUDA_ARCHITECTURES)),$(wildcard $(CUTLASS)/cutlass/cutlass.h)),$\
  $(BUILD)/obj/$(cuda_folder)/cutlass/gated_gemm.cu.o)
ifneq ($(cutlass_object),)
EXTRA_OBJECTS += $(cutlass_object)
$(cutlass_object): NVCC_CODE := -gencode arch=compute_90a,code=sm_90a -DNDEBUG -isystem $(CUTLASS)
else
LIBRARY_SOURCES += $(cuda_folder)/cutlass/without_gated_gemm.cpp
endif

# Later cards compile the newest architecture's PTX when the program starts.
newest_architecture := $(lastword $(CUDA_ARCHITECTURES))
NVCC_CODE := $(foreach sm,$(CUDA_ARCHITECTURES),-gencode arch=compute_$(sm),code=sm_$(sm)) \
  -gencode arch=compute_$(newest_architecture),code=compute_$(newest_architecture)
ifneq ($(wildcard $(CUTLASS)/cutlass/cutlass.h),)
EXTRA_OBJECTS += $(BUILD)/obj/$(cuda_folder)/cutlass/grouped_gemm.cu.o
$(BUILD)/obj/$(cuda_folder)/cutlass/grouped_gemm.cu.o: private NVCC_CODE += -DNDEBUG -isystem $(CUTLASS)
else
LIBRARY_SOURCES += $(cuda_folder)/cutlass/without_grouped_gemm.cpp
endif
NVCC_FLAGS = -ccbin $(CXX) -std=c++20 -O2 -lineinfo --expt-relaxed-constexpr -Iinclude $(CPPFLAGS) $(NVCC_CODE) \
  -Xptxas -warn-spills,-warn-lmem-usage $(if $(WERROR),-Werror all-warnings)
$(patsubst %,$(BUILD)/obj/%.o,$(filter $(cuda_folder)/%,$(LIBRARY_SOURCES)) $(cuda_tests)) $(EXTRA_OBJECTS): $(BUILD)/records/nvcc

$(BUILD)/obj/%.cu.o: %.cu
	@mkdir -p $(@D)
	@echo "NVCC $<"
	@$(LAUNCHER) $(NVCC) $(NVCC_FLAGS) -MMD -MP -MF $(@:.o=.d) -c $< -o $@
endif

ifneq ($(cuda_notice),)
.PHONY: cuda-notice
$(BUILD)/libtessera.a: | cuda-notice
cuda-notice:
	@echo "$(cuda_notice)"
endif
