#pragma once

#include <cudnn.h>

#include <string>

#include "../shared_library.hpp"

// cuDNN, loaded on first use.
namespace tessera::cuda {

std::string runtime_library();
const SharedLibrary& cudnn_library();
// One for the life of the process, which has one GPU.
cudnnHandle_t cudnn_handle();
// The handle, with its later work going to this stream.
cudnnHandle_t cudnn_on(cudaStream_t stream);
// `doing` completes "while ...".
void check(cudnnStatus_t status, const char* doing);

// 0 without the library, which not every model needs.
size_t cudnn_version();

}  // namespace tessera::cuda
