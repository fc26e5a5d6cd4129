#include "cudnn_windows.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <deque>
#include <span>

#include "cudnn_library.hpp"

namespace tessera::cuda {
namespace {

// The numbers that admits_algorithm goes by.
static_assert(CUDNN_CONVOLUTION_FWD_ALGO_GEMM == 2 && CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD == 6);
static_assert(CUDNN_CONVOLUTION_BWD_DATA_ALGO_1 == 1 && CUDNN_CONVOLUTION_BWD_DATA_ALGO_WINOGRAD == 4);
static_assert(CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1 == 1 && CUDNN_CONVOLUTION_BWD_FILTER_ALGO_3 == 3);

struct Api {
  const SharedLibrary& library = cudnn_library();
  TESSERA_IMPORT(cudnnCreateTensorDescriptor);
  TESSERA_IMPORT(cudnnSetTensorNdDescriptorEx);
  TESSERA_IMPORT(cudnnDestroyTensorDescriptor);
  TESSERA_IMPORT(cudnnCreateFilterDescriptor);
  TESSERA_IMPORT(cudnnSetFilterNdDescriptor);
  TESSERA_IMPORT(cudnnDestroyFilterDescriptor);
  TESSERA_IMPORT(cudnnCreateConvolutionDescriptor);
  TESSERA_IMPORT(cudnnSetConvolutionNdDescriptor);
  TESSERA_IMPORT(cudnnSetConvolutionGroupCount);
  TESSERA_IMPORT(cudnnSetConvolutionMathType);
  TESSERA_IMPORT(cudnnDestroyConvolutionDescriptor);
  TESSERA_IMPORT(cudnnCreatePoolingDescriptor);
  TESSERA_IMPORT(cudnnSetPoolingNdDescriptor);
  TESSERA_IMPORT(cudnnDestroyPoolingDescriptor);
  TESSERA_IMPORT(cudnnGetConvolutionForwardAlgorithm_v7);
  TESSERA_IMPORT(cudnnGetConvolutionBackwardDataAlgorithm_v7);
  TESSERA_IMPORT(cudnnGetConvolutionBackwardFilterAlgorithm_v7);
  TESSERA_IMPORT(cudnnGetConvolutionForwardWorkspaceSize);
  TESSERA_IMPORT(cudnnGetConvolutionBackwardDataWorkspaceSize);
  TESSERA_IMPORT(cudnnGetConvolutionBackwardFilterWorkspaceSize);
  TESSERA_IMPORT(cudnnConvolutionForward);
  TESSERA_IMPORT(cudnnConvolutionBackwardData);
  TESSERA_IMPORT(cudnnConvolutionBackwardFilter);
  TESSERA_IMPORT(cudnnPoolingForward);
  TESSERA_IMPORT(cudnnPoolingBackward);
};

const Api& api() {
  static const Api loaded;
  return loaded;
}

template <class Object>
using Owned = std::unique_ptr<Object, cudnnStatus_t (*)(Object*)>;

template <class Object>
Owned<Object> make_descriptor(cudnnStatus_t (*create)(Object**), cudnnStatus_t (*destroy)(Object*)) {
  Object* fresh = nullptr;
  check(create(&fresh), "making a descriptor");
  return {fresh, destroy};
}

cudnnDataType_t data_type(DType type) { return is_bf16(type) ? CUDNN_DATA_BFLOAT16 : CUDNN_DATA_FLOAT; }

int length(const std::vector<int>& list) { return static_cast<int>(list.size()); }

Owned<cudnnTensorStruct> describe_tensor(const std::vector<int>& sizes, DType type) {
  auto tensor = make_descriptor(api().cudnnCreateTensorDescriptor, api().cudnnDestroyTensorDescriptor);
  check(
      api().cudnnSetTensorNdDescriptorEx(tensor.get(), CUDNN_TENSOR_NCHW, data_type(type), length(sizes), sizes.data()),
      "describing an image");
  return tensor;
}

bool is_unsupported(cudnnStatus_t status) { return CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_NOT_SUPPORTED; }

std::string path_name(WindowWork work, int algorithm) {
  switch (work) {
    case WindowWork::convolution: return fmt::format("cuDNN's convolution algorithm {}", algorithm);
    case WindowWork::input_gradient: return fmt::format("cuDNN's input gradient algorithm {}", algorithm);
    case WindowWork::weight_gradient: return fmt::format("cuDNN's weight gradient algorithm {}", algorithm);
    case WindowWork::pooling: return "cuDNN's pooling";
    case WindowWork::pooling_gradient: break;
  }
  return "cuDNN's pooling gradient";
}

}  // namespace

class CudnnWindows::Described {
 public:
  Described(const WindowDescriptors& wanted, bool deterministic, const std::set<std::string>& avoided)
      : wanted_(wanted) {
    if (wanted.work == WindowWork::pooling || wanted.work == WindowWork::pooling_gradient) {
      describe_pooling();
    } else {
      describe_convolution();
      list_algorithms(deterministic);
    }
    std::erase_if(algorithms_, [&](int algorithm) { return avoided.contains(path_name(wanted.work, algorithm)); });
  }

  const WindowDescriptors& wanted() const { return wanted_; }

  int algorithm() const { return algorithms_.front(); }

  // cuDNN may still refuse an algorithm that it suggested.
  bool run(const WindowCall& call, cudaStream_t stream) {
    for (; !algorithms_.empty(); algorithms_.pop_front()) {
      const cudnnStatus_t status = queue(call, algorithms_.front(), cudnn_on(stream));
      if (is_unsupported(status)) continue;
      check(status, "queueing a convolution or pooling");
      return true;
    }
    return false;
  }

 private:
  void describe_pooling() {
    const WindowDescriptors& d = wanted_;
    const cudnnPoolingMode_t mode =
        d.maximum ? CUDNN_POOLING_MAX_DETERMINISTIC : CUDNN_POOLING_AVERAGE_COUNT_INCLUDE_PADDING;
    check(api().cudnnSetPoolingNdDescriptor(pooling_.get(), mode, CUDNN_PROPAGATE_NAN, length(d.window),
                                            d.window.data(), d.padding.data(), d.stride.data()),
          "describing a pooling");
    algorithms_ = {0};
  }

  void describe_convolution() {
    const WindowDescriptors& d = wanted_;
    check(api().cudnnSetFilterNdDescriptor(filter_.get(), data_type(d.type), CUDNN_TENSOR_NCHW, length(d.filter),
                                           d.filter.data()),
          "describing a convolution's weights");
    check(api().cudnnSetConvolutionNdDescriptor(convolution_.get(), length(d.window), d.padding.data(), d.stride.data(),
                                                d.dilation.data(), CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT),
          "describing a convolution");
    check(api().cudnnSetConvolutionGroupCount(convolution_.get(), d.groups), "describing a convolution's groups");
    check(api().cudnnSetConvolutionMathType(convolution_.get(), d.tensor_cores ? CUDNN_TENSOR_OP_MATH : CUDNN_FMA_MATH),
          "choosing a convolution's arithmetic");
  }

  // In the order of cuDNN's heuristic, which times nothing, so that every run takes the same one.
  void list_algorithms(bool deterministic) {
    const auto list = [&]<class Result>(Result, auto suggest, auto workspace_size, auto first, auto second,
                                        auto result) {
      std::array<Result, 32> results{};
      int count = 0;
      const cudnnStatus_t status = suggest(cudnn_handle(), first, second, convolution_.get(), result,
                                           static_cast<int>(results.size()), &count, results.data());
      if (is_unsupported(status)) return;
      check(status, "asking for convolution algorithms");
      for (const Result& suggested : std::span(results).first(count)) {
        if (suggested.status != CUDNN_STATUS_SUCCESS || !admits_algorithm(wanted_.work, suggested.algo, deterministic))
          continue;
        if (deterministic && suggested.determinism != CUDNN_DETERMINISTIC) continue;
        // The suggestion's own figure may be for other arithmetic than the descriptor's.
        size_t bytes = 0;
        if (workspace_size(cudnn_handle(), first, second, convolution_.get(), result, suggested.algo, &bytes) ==
                CUDNN_STATUS_SUCCESS &&
            static_cast<int64_t>(bytes) <= wanted_.workspace_bytes) {
          algorithms_.push_back(suggested.algo);
        }
      }
    };
    if (wanted_.work == WindowWork::convolution) {
      list(cudnnConvolutionFwdAlgoPerf_t{}, api().cudnnGetConvolutionForwardAlgorithm_v7,
           api().cudnnGetConvolutionForwardWorkspaceSize, x_.get(), filter_.get(), y_.get());
    } else if (wanted_.work == WindowWork::input_gradient) {
      list(cudnnConvolutionBwdDataAlgoPerf_t{}, api().cudnnGetConvolutionBackwardDataAlgorithm_v7,
           api().cudnnGetConvolutionBackwardDataWorkspaceSize, filter_.get(), y_.get(), x_.get());
    } else {
      list(cudnnConvolutionBwdFilterAlgoPerf_t{}, api().cudnnGetConvolutionBackwardFilterAlgorithm_v7,
           api().cudnnGetConvolutionBackwardFilterWorkspaceSize, x_.get(), y_.get(), filter_.get());
    }
  }

  cudnnStatus_t queue(const WindowCall& call, int algorithm, cudnnHandle_t handle) const {
    const float one = 1;
    const float* beta = &wanted_.beta;
    void* workspace = call.workspace.memory.address;
    const size_t bytes = call.workspace.bytes;
    switch (call.work) {
      case WindowWork::convolution:
        return api().cudnnConvolutionForward(handle, &one, x_.get(), call.x.address, filter_.get(), call.weight.address,
                                             convolution_.get(), static_cast<cudnnConvolutionFwdAlgo_t>(algorithm),
                                             workspace, bytes, beta, y_.get(), call.y.address);
      case WindowWork::input_gradient:
        return api().cudnnConvolutionBackwardData(
            handle, &one, filter_.get(), call.weight.address, y_.get(), call.dy.address, convolution_.get(),
            static_cast<cudnnConvolutionBwdDataAlgo_t>(algorithm), workspace, bytes, beta, x_.get(), call.dx.address);
      case WindowWork::weight_gradient:
        return api().cudnnConvolutionBackwardFilter(handle, &one, x_.get(), call.x.address, y_.get(), call.dy.address,
                                                    convolution_.get(),
                                                    static_cast<cudnnConvolutionBwdFilterAlgo_t>(algorithm), workspace,
                                                    bytes, beta, filter_.get(), call.weight.address);
      case WindowWork::pooling:
        return api().cudnnPoolingForward(handle, pooling_.get(), &one, x_.get(), call.x.address, beta, y_.get(),
                                         call.y.address);
      case WindowWork::pooling_gradient: break;
    }
    // A mean's gradient reads neither x nor y, so tensors of their shapes stand in.
    return api().cudnnPoolingBackward(handle, pooling_.get(), &one, y_.get(), (call.y ? call.y : call.dy).address,
                                      y_.get(), call.dy.address, x_.get(), (call.x ? call.x : call.dx).address, beta,
                                      x_.get(), call.dx.address);
  }

  WindowDescriptors wanted_;
  Owned<cudnnTensorStruct> x_ = describe_tensor(wanted_.x, wanted_.type), y_ = describe_tensor(wanted_.y, wanted_.type);
  Owned<cudnnFilterStruct> filter_ =
      make_descriptor(api().cudnnCreateFilterDescriptor, api().cudnnDestroyFilterDescriptor);
  Owned<cudnnConvolutionStruct> convolution_ =
      make_descriptor(api().cudnnCreateConvolutionDescriptor, api().cudnnDestroyConvolutionDescriptor);
  Owned<cudnnPoolingStruct> pooling_ =
      make_descriptor(api().cudnnCreatePoolingDescriptor, api().cudnnDestroyPoolingDescriptor);
  std::deque<int> algorithms_;
};

CudnnWindows::CudnnWindows(bool deterministic) : deterministic_(deterministic) {}
CudnnWindows::~CudnnWindows() = default;

bool CudnnWindows::run(const WindowCall& call, cudaStream_t stream) {
  if (fits_descriptors(call.shape)) {
    const WindowDescriptors wanted = descriptors_of(call);
    const auto found = std::ranges::find(known_, wanted, &Described::wanted);
    Described& described = found != known_.end() ? *found : known_.emplace_back(wanted, deterministic_, avoided_);
    if (described.run(call, stream)) {
      last_.emplace(call.work, described.algorithm());
      return true;
    }
  }
  last_.reset();
  ++refusals_;
  return false;
}

std::string CudnnWindows::last_path() const { return last_ ? path_name(last_->first, last_->second) : ""; }

void CudnnWindows::avoid(const std::set<std::string>& paths) {
  avoided_ = paths;
  known_.clear();
}

}  // namespace tessera::cuda
