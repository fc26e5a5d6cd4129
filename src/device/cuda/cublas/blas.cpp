#include "blas.hpp"

#include <cublasLt.h>

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "../shared_library.hpp"
#include "gemm_admission.hpp"
#include "tessera/core/error.hpp"

namespace tessera::cuda {
namespace {

struct Api {
  SharedLibrary library{fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR)};
  TESSERA_IMPORT(cublasLtCreate);
  TESSERA_IMPORT(cublasLtDestroy);
  TESSERA_IMPORT(cublasLtGetStatusString);
  TESSERA_IMPORT(cublasLtGetVersion);
  TESSERA_IMPORT(cublasLtMatmul);
  TESSERA_IMPORT(cublasLtMatmulAlgoConfigGetAttribute);
  TESSERA_IMPORT(cublasLtMatmulAlgoGetHeuristic);
  TESSERA_IMPORT(cublasLtMatmulDescInit_internal);
  TESSERA_IMPORT(cublasLtMatmulDescSetAttribute);
  TESSERA_IMPORT(cublasLtMatmulPreferenceInit_internal);
  TESSERA_IMPORT(cublasLtMatmulPreferenceSetAttribute);
  TESSERA_IMPORT(cublasLtMatrixLayoutInit_internal);
  TESSERA_IMPORT(cublasLtMatrixLayoutSetAttribute);
};

const Api& api() {
  static const Api loaded;
  return loaded;
}

void check(cublasStatus_t status, const char* doing) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail("cuBLASLt failed while {}: {}", doing, api().cublasLtGetStatusString(status));
}

bool is_refusal(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE ||
         status == CUBLAS_STATUS_ARCH_MISMATCH;
}

// The library takes each attribute by address, and insists on its exact size.
template <class Setter, class Descriptor, class Attribute, class Value>
void set(Setter setter, Descriptor& descriptor, Attribute attribute, Value value) {
  check(setter(&descriptor, attribute, &value, sizeof value), "describing a product");
}

void describe(cublasLtMatrixLayoutOpaque_t& descriptor, const MatrixLayout& matrix, int64_t batch) {
  const cudaDataType type = matrix.type == DType::e4m3 ? CUDA_R_8F_E4M3
                            : is_bf16(matrix.type)     ? CUDA_R_16BF
                                                       : CUDA_R_32F;
  check(api().cublasLtMatrixLayoutInit_internal(&descriptor, sizeof descriptor, type, matrix.rows, matrix.columns,
                                                matrix.leading),
        "describing a matrix");
  if (batch == 1) return;
  const auto setter = api().cublasLtMatrixLayoutSetAttribute;
  set(setter, descriptor, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch));
  set(setter, descriptor, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
}

// Block scales came with cuBLAS 12.9. Returns whether both the headers and the library have them.
bool ask_for_block_scales([[maybe_unused]] cublasLtMatmulDescOpaque_t& operation,
                          [[maybe_unused]] const GemmLayout& layout) {
#if CUBLAS_VERSION >= 120900
  if (blas_version() < 120900) return false;
  const auto mode = [](const MatrixLayout& matrix) {
    return int32_t{matrix.scaling == Fp8Scales::tiles ? CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F
                                                      : CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F};
  };
  set(api().cublasLtMatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, mode(layout.a));
  set(api().cublasLtMatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, mode(layout.b));
  return true;
#else
  return false;
#endif
}

// Whether it can be described to the library, which then may still have no algorithm.
bool ask_for_epilogue(cublasLtMatmulDescOpaque_t& operation, const GemmLayout& layout) {
  using enum GemmEpilogue;
  const auto setter = api().cublasLtMatmulDescSetAttribute;
  uint32_t epilogue = layout.bias_alignment != 0 ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
  if (layout.epilogue == gelu)
    epilogue = layout.bias_alignment != 0 ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX;
  if (layout.epilogue == gelu_gradient) epilogue = CUBLASLT_EPILOGUE_DGELU;
  set(setter, operation, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue);
  if (layout.epilogue == none || layout.epilogue == residual) return true;
  if (layout.c.leading % 8 != 0 || layout.beside_alignment < 16) return false;
  set(setter, operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, layout.c.leading);
  return true;
}

// The algorithms of such a feature stand or fall together, since Tessera's own kernels can do without it.
std::string feature_of(const GemmLayout& layout) {
  using enum GemmEpilogue;
  if (layout.is_fp8())
    return fmt::format("cuBLASLt's fp8 products with scales by {}", kernels::scales_name(layout.a.scaling));
  if (layout.epilogue == residual) return "cuBLASLt's residual addition";
  return layout.epilogue == none ? "" : layout.epilogue == gelu ? "cuBLASLt's GELU" : "cuBLASLt's GELU gradient";
}

// Those of all GEMMs with one layout.
struct Descriptors {
  cublasLtMatmulDescOpaque_t operation{};
  cublasLtMatrixLayoutOpaque_t a{}, b{}, c{};
  std::vector<cublasLtMatmulAlgo_t> algorithms;
  int chosen = 0;
  bool describable = true;

  Descriptors(const GemmLayout& layout, int32_t multiprocessors) {
    check(api().cublasLtMatmulDescInit_internal(&operation, sizeof operation, CUBLAS_COMPUTE_32F, CUDA_R_32F),
          "describing a product");
    const auto use = [](const MatrixLayout& matrix) { return int32_t{matrix.transposed ? CUBLAS_OP_T : CUBLAS_OP_N}; };
    const auto setter = api().cublasLtMatmulDescSetAttribute;
    set(setter, operation, CUBLASLT_MATMUL_DESC_TRANSA, use(layout.a));
    set(setter, operation, CUBLASLT_MATMUL_DESC_TRANSB, use(layout.b));
    if (multiprocessors > 0) set(setter, operation, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, multiprocessors);
    describable = ask_for_epilogue(operation, layout);
    if (layout.is_fp8() && layout.a.scaling != Fp8Scales::tensor) describable = ask_for_block_scales(operation, layout);
    describe(a, layout.a, layout.batch);
    describe(b, layout.b, layout.batch);
    describe(c, layout.c, layout.batch);
  }

  void point_at(const Gemm& gemm) {
    const auto point = [&](cublasLtMatmulDescAttributes_t attribute, const void* address) {
      if (address != nullptr) set(api().cublasLtMatmulDescSetAttribute, operation, attribute, address);
    };
    point(CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.bias);
    point(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, gemm.a.scales);
    point(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, gemm.b.scales);
    if (gemm.epilogue != GemmEpilogue::residual) point(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, gemm.beside);
  }
};

void describe(cublasLtMatmulPreferenceOpaque_t& limits, const GemmLayout& layout, bool may_split) {
  check(api().cublasLtMatmulPreferenceInit_internal(&limits, sizeof limits), "describing a product");
  const auto setter = api().cublasLtMatmulPreferenceSetAttribute;
  set(setter, limits, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, static_cast<uint64_t>(layout.workspace_bytes));
  // The other schemes keep a split sum's parts in the result's type.
  const uint32_t schemes = may_split ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE : CUBLASLT_REDUCTION_SCHEME_NONE;
  set(setter, limits, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, schemes);
  set(setter, limits, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, layout.a.alignment);
  set(setter, limits, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, layout.b.alignment);
  set(setter, limits, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
      std::min(layout.c.alignment, layout.beside_alignment));
  set(setter, limits, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, layout.c.alignment);
}

int32_t setting_of(const cublasLtMatmulAlgo_t& algorithm, cublasLtMatmulAlgoConfigAttributes_t attribute) {
  int32_t value = 0;
  size_t written = 0;
  check(api().cublasLtMatmulAlgoConfigGetAttribute(&algorithm, attribute, &value, sizeof value, &written),
        "examining an algorithm");
  return value;
}

Suggestion configuration_of(const cublasLtMatmulAlgo_t& algorithm) {
  return {setting_of(algorithm, CUBLASLT_ALGO_CONFIG_ID), setting_of(algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM)};
}

// One number stands for a whole family of kernels, which may be all that a card has.
std::string path_name(const cublasLtMatmulAlgo_t& algorithm) {
  return fmt::format(
      "cuBLASLt's algorithm {} with tile {}, stages {} and split {}", setting_of(algorithm, CUBLASLT_ALGO_CONFIG_ID),
      setting_of(algorithm, CUBLASLT_ALGO_CONFIG_TILE_ID), setting_of(algorithm, CUBLASLT_ALGO_CONFIG_STAGES_ID),
      setting_of(algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM));
}

}  // namespace

struct Blas::State {
  cublasLtHandle_t handle = nullptr;
  std::map<GemmLayout, Descriptors> known;
  std::set<std::string> avoided;
  int multiprocessors = 0;

  Descriptors& descriptors_of(const Gemm& gemm) {
    const GemmLayout layout = layout_of(gemm);
    const auto [entry, fresh] = known.try_emplace(layout, layout, multiprocessors);
    Descriptors& descriptors = entry->second;
    descriptors.point_at(gemm);
    if (fresh && descriptors.describable && !avoided.contains(feature_of(layout)))
      descriptors.algorithms = candidates(descriptors, layout);
    return descriptors;
  }

  std::vector<cublasLtMatmulAlgo_t> candidates(Descriptors& d, const GemmLayout& layout) const {
    std::vector<cublasLtMatmulAlgo_t> all, sound;
    const auto suggest = [&](bool may_split) {
      all = suggested(d, layout, may_split);
      std::vector<Suggestion> configurations(all.size());
      std::ranges::transform(all, configurations.begin(), configuration_of);
      return configurations;
    };
    for (const int position : sound_algorithms(layout, suggest)) sound.push_back(all[position]);
    return sound;
  }

  std::vector<cublasLtMatmulAlgo_t> suggested(Descriptors& d, const GemmLayout& layout, bool may_split) const {
    const int most = 8 + static_cast<int>(avoided.size());
    cublasLtMatmulPreferenceOpaque_t limits{};
    describe(limits, layout, may_split);
    std::vector<cublasLtMatmulHeuristicResult_t> results(most);
    int count = 0;
    const cublasStatus_t status = api().cublasLtMatmulAlgoGetHeuristic(handle, &d.operation, &d.a, &d.b, &d.c, &d.c,
                                                                       &limits, most, results.data(), &count);
    if (is_refusal(status)) return {};
    check(status, "choosing an algorithm");
    std::vector<cublasLtMatmulAlgo_t> algorithms;
    for (int i = 0; i < count; ++i) {
      if (results[i].state == CUBLAS_STATUS_SUCCESS && !avoided.contains(path_name(results[i].algo)))
        algorithms.push_back(results[i].algo);
    }
    return algorithms;
  }

  cublasStatus_t multiply(Descriptors& d, int algorithm, const Gemm& p, cudaStream_t stream) const {
    const void* added = p.epilogue == GemmEpilogue::residual ? p.beside : p.c.data;
    const float beta = p.accumulate || p.epilogue == GemmEpilogue::residual ? 1 : 0;
    return api().cublasLtMatmul(handle, &d.operation, &p.scale, p.a.data, &d.a, p.b.data, &d.b, &beta, added, &d.c,
                                p.c.data, &d.c, &d.algorithms[algorithm], p.workspace, p.workspace_bytes, stream);
  }
};

Blas::Blas() : state_(std::make_unique<State>()) { check(api().cublasLtCreate(&state_->handle), "starting"); }

Blas::~Blas() {
  if (may_wait_for_gpu()) api().cublasLtDestroy(state_->handle);
}

bool Blas::multiply(const Gemm& p, cudaStream_t stream) {
  Descriptors& d = state_->descriptors_of(p);
  if (d.algorithms.empty()) return false;
  check(state_->multiply(d, d.chosen, p, stream), "multiplying");
  return true;
}

bool Blas::try_algorithm(const Gemm& gemm, int algorithm, cudaStream_t stream) {
  const cublasStatus_t status = state_->multiply(state_->descriptors_of(gemm), algorithm, gemm, stream);
  if (!is_refusal(status)) check(status, "trying an algorithm");
  return !is_refusal(status);
}

int Blas::algorithms(const Gemm& gemm) { return static_cast<int>(state_->descriptors_of(gemm).algorithms.size()); }

void Blas::choose(const Gemm& gemm, int algorithm) { state_->descriptors_of(gemm).chosen = algorithm; }

std::string Blas::path_of(const Gemm& gemm) {
  const Descriptors& d = state_->descriptors_of(gemm);
  if (d.algorithms.empty()) return "";
  const std::string feature = feature_of(layout_of(gemm));
  return feature.empty() ? path_name(d.algorithms[d.chosen]) : feature;
}

void Blas::avoid(const std::set<std::string>& paths) {
  state_->avoided = paths;
  state_->known.clear();
}

bool Blas::target_multiprocessors(int count) {
  if (std::exchange(state_->multiprocessors, count) == count) return false;
  state_->known.clear();
  return true;
}

size_t blas_version() { return api().cublasLtGetVersion(); }

}  // namespace tessera::cuda
