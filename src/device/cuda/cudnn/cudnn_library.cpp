#include "cudnn_library.hpp"

#include "tessera/core/error.hpp"

namespace tessera::cuda {
namespace {

struct Api {
  SharedLibrary library{fmt::format("libcudnn.so.{}", CUDNN_MAJOR)};
  TESSERA_IMPORT(cudnnCreate);
  TESSERA_IMPORT(cudnnGetErrorString);
  TESSERA_IMPORT(cudnnGetVersion);
  TESSERA_IMPORT(cudnnSetStream);
};

const Api& api() {
  static const Api loaded;
  return loaded;
}

}  // namespace

std::string runtime_library() { return fmt::format("libcudart.so.{}", CUDART_VERSION / 1000); }

const SharedLibrary& cudnn_library() { return api().library; }

size_t cudnn_version() {
  try {
    return api().cudnnGetVersion();
  } catch (const Error&) {
    return 0;
  }
}

cudnnHandle_t cudnn_handle() {
  static cudnnHandle_t created = [] {
    // These are loaded later by bare name, which finds them outside the loader's path only if they are in memory.
    const SharedLibrary compiler(fmt::format("libnvrtc.so.{}", CUDART_VERSION / 1000));
    const SharedLibrary runtime(runtime_library());
    cudnnHandle_t fresh = nullptr;
    check(api().cudnnCreate(&fresh), "starting");
    return fresh;
  }();
  return created;
}

cudnnHandle_t cudnn_on(cudaStream_t stream) {
  check(api().cudnnSetStream(cudnn_handle(), stream), "choosing a stream");
  return cudnn_handle();
}

void check(cudnnStatus_t status, const char* doing) {
  if (status != CUDNN_STATUS_SUCCESS) fail("cuDNN failed while {}: {}", doing, api().cudnnGetErrorString(status));
}

}  // namespace tessera::cuda
