// The Makefile defines TESSERA_COMMIT, and TESSERA_CUDA_ARCHITECTURES in a build with that back end.
#include "build_description.hpp"

#include <CbcConfig.h>
#include <H5public.h>
#include <fmt/format.h>
#include <mpi.h>
#include <oneapi/dnnl/dnnl.h>
#include <xxhash.h>

#include <array>
#include <boost/version.hpp>
#include <nlohmann/json.hpp>
#include <vector>

#ifdef TESSERA_CUDA_ARCHITECTURES
#include <cublasLt.h>
#include <cuda_runtime_api.h>
#include <cudnn_version.h>
#include <nccl.h>
#endif
#ifdef TESSERA_CUDNN_FRONTEND
#include <cudnn_frontend_version.h>
#endif
#ifdef TESSERA_CUTLASS
#include <cutlass/version.h>
#endif

#include "tessera/core/version.hpp"

namespace tessera::cli {
namespace {

struct Row {
  const char* name;
  std::string text;
};

std::string dotted(int64_t major, int64_t minor, int64_t patch) { return fmt::format("{}.{}.{}", major, minor, patch); }

// Two decimal digits each for the minor version and the patch.
std::string dotted(int64_t packed) { return dotted(packed / 10000, packed / 100 % 100, packed % 100); }

std::string mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> buffer{};
  int length = 0;
  MPI_Get_library_version(buffer.data(), &length);
  const std::string text = buffer.data();
  return text.substr(0, text.find_first_of(",\n"));
}

std::string hdf5_version() {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  H5get_libversion(&major, &minor, &release);
  return dotted(major, minor, release);
}

std::vector<Row> rows() {
  const dnnl_version_t& onednn = *dnnl_version();
  return {
      {"commit", TESSERA_COMMIT},
#ifdef TESSERA_CUDA_ARCHITECTURES
      {"back ends", "cpu, cuda (" TESSERA_CUDA_ARCHITECTURES ")"},
#else
      {"back ends", "cpu"},
#endif
      {"compiler", __VERSION__},
      {"MPI", mpi_version()},
      {"HDF5", hdf5_version()},
      {"oneDNN", dotted(onednn.major, onednn.minor, onednn.patch)},
      {"CBC", CBC_VERSION},
      {"Boost", dotted(BOOST_VERSION / 100000, BOOST_VERSION / 100 % 1000, BOOST_VERSION % 100)},
      {"fmt", dotted(FMT_VERSION)},
      {"nlohmann/json", dotted(NLOHMANN_JSON_VERSION_MAJOR, NLOHMANN_JSON_VERSION_MINOR, NLOHMANN_JSON_VERSION_PATCH)},
      {"xxHash", dotted(XXH_versionNumber())},
#ifdef TESSERA_CUDA_ARCHITECTURES
      // These are the headers' versions, since a login node may lack the libraries.
      {"CUDA", fmt::format("{}.{}", CUDART_VERSION / 1000, CUDART_VERSION / 10 % 100)},
      {"cuBLAS", dotted(CUBLAS_VER_MAJOR, CUBLAS_VER_MINOR, CUBLAS_VER_PATCH)},
      {"cuDNN", dotted(CUDNN_MAJOR, CUDNN_MINOR, CUDNN_PATCHLEVEL)},
      {"NCCL", dotted(NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH)},
#ifdef TESSERA_CUDNN_FRONTEND
      {"cudnn-frontend", dotted(CUDNN_FRONTEND_VERSION)},
#else
      {"cudnn-frontend", "none, so no fused attention"},
#endif
#ifdef TESSERA_CUTLASS
      {"CUTLASS", dotted(CUTLASS_MAJOR, CUTLASS_MINOR, CUTLASS_PATCH)},
#else
      {"CUTLASS", "none, so SwiGLU is a separate kernel"},
#endif
#endif
  };
}

}  // namespace

std::string describe_build() {
  std::string text = fmt::format("tessera {}", version);
  for (const Row& row : rows()) text += fmt::format("\n{:<16}{}", row.name, row.text);
  return text;
}

}  // namespace tessera::cli
