#include "emulated_device.hpp"

#include <cstdlib>

#include "device/cuda/kernels/all.hpp"
#include "device/cuda/kernels/sequences/attention_tiles.hpp"
#include "emulator.hpp"
#include "tessera/core/units.hpp"
#include "tessera/device/reference.hpp"

namespace tessera::test {
namespace {

// Element (row, column) of a matrix as it is stored, held to what cuBLASLt is told of it.
class StoredMatrix {
 public:
  StoredMatrix(void* data, const cuda::MatrixLayout& layout, int64_t batch)
      : data_(static_cast<std::byte*>(data) + batch * layout.batch_stride * size_of(layout.type)), layout_(layout) {
    if (layout.leading < layout.rows) fail("a leading dimension is less than the number of rows");
    if (reinterpret_cast<uintptr_t>(data) % layout.alignment != 0) fail("a matrix lacks its promised alignment");
  }

  int64_t rows() const { return layout_.transposed ? layout_.columns : layout_.rows; }
  int64_t columns() const { return layout_.transposed ? layout_.rows : layout_.columns; }

  float get(int64_t row, int64_t column) const {
    return with_real_type(layout_.type, [&]<class T>(T) { return static_cast<float>(at<T>(row, column)); });
  }
  void set(int64_t row, int64_t column, float value) const {
    with_real_type(layout_.type, [&]<class T>(T) { at<T>(row, column) = T(value); });
  }
  // One row after another, or one column after another.
  std::vector<float> lines(bool of_rows) const {
    std::vector<float> values(rows() * columns());
    for (int64_t i = 0; i < rows(); ++i) {
      for (int64_t j = 0; j < columns(); ++j) values[of_rows ? i * columns() + j : j * rows() + i] = get(i, j);
    }
    return values;
  }

 private:
  template <class T>
  T& at(int64_t row, int64_t column) const {
    if (layout_.transposed) std::swap(row, column);
    return reinterpret_cast<T*>(data_)[column * layout_.leading + row];
  }

  std::byte* data_;
  cuda::MatrixLayout layout_;
};

void multiply_column_major(const cuda::Gemm& gemm, int64_t batch) {
  const cuda::GemmLayout layout = cuda::layout_of(gemm);
  const StoredMatrix a(gemm.a.data, layout.a, batch);
  const StoredMatrix b(gemm.b.data, layout.b, batch);
  const StoredMatrix c(gemm.c.data, layout.c, batch);
  if (a.rows() != c.rows() || a.columns() != b.rows() || b.columns() != c.columns()) fail("the layouts do not match");
  const std::vector<float> rows = a.lines(true);
  const std::vector<float> columns = b.lines(false);
  const int64_t depth = a.columns();
  for (int64_t i = 0; i < c.rows(); ++i) {
    const float bias = with_real_type(layout.c.type, [&]<class T>(T) {
      return layout.bias_alignment == 0 ? 0 : static_cast<float>(static_cast<const T*>(gemm.bias)[i]);
    });
    for (int64_t j = 0; j < c.columns(); ++j) {
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int64_t l = 0; l < depth; ++l) sum += rows[i * depth + l] * columns[j * depth + l];
      c.set(i, j, gemm.scale * sum + bias + (layout.accumulate ? c.get(i, j) : 0));
    }
  }
}

// An 8-bit factor as bf16, with its scales where cuBLASLt's manual puts them. Its stored columns run along the sum.
std::vector<BFloat16> widened(const cuda::Matrix& factor, int64_t lines, int64_t depth) {
  std::vector<BFloat16> values;
  const int64_t blocks = round_up(depth / 128, 4);
  for (int64_t line = 0; line < lines; ++line) {
    for (int64_t p = 0; p < depth; ++p) {
      const int64_t scale = factor.scaling == Fp8Scales::tensor   ? 0
                            : factor.scaling == Fp8Scales::strips ? p / 128 * lines + line
                                                                  : line / 128 * blocks + p / 128;
      values.emplace_back(scalar::from_e4m3(static_cast<uint8_t*>(factor.data)[line * factor.leading + p]) *
                          factor.scales[scale]);
    }
  }
  return values;
}

bool multiply_with_epilogue(cuda::Gemm gemm) {
  constexpr auto gelu = kernels::ActivationFunction::gelu_tanh;
  const int64_t count = gemm.m * gemm.n;
  const Ref beside = Ref::at(gemm.beside), c = Ref::at(gemm.c.data);
  if (gemm.epilogue == cuda::GemmEpilogue::residual) {
    std::memmove(c.address, beside.address, count * size_of(gemm.c.type));
    gemm.accumulate = true;
  } else if (gemm.m % 8 != 0) {
    return false;
  }
  if (gemm.epilogue == cuda::GemmEpilogue::gelu) gemm.c.data = beside.address;
  multiply_column_major(gemm, 0);
  if (gemm.epilogue == cuda::GemmEpilogue::gelu) run_reference(kernels::Activate{gelu, count, gemm.c.type, beside, c});
  if (gemm.epilogue == cuda::GemmEpilogue::gelu_gradient)
    run_reference(kernels::ActivateBackward{gelu, count, gemm.c.type, beside, c, c});
  return true;
}

bool multiply_in_fp8(cuda::Gemm gemm) {
  if (!gemm.a.transposed || gemm.b.transposed) fail("8-bit factors must run along the sum");
  std::vector<BFloat16> a = widened(gemm.a, gemm.m, gemm.k), b = widened(gemm.b, gemm.n, gemm.k);
  gemm.a = {a.data(), DType::bf16, gemm.k, 0, true};
  gemm.b = {b.data(), DType::bf16, gemm.k};
  multiply_column_major(gemm, 0);
  return true;
}

// y = the convolution + beta * y, rounded once.
void convolve(const kernels::WindowShape& shape, float beta, const cuda::WindowCall& at) {
  kernels::WindowShape wide = shape;
  wide.type = DType::f32;
  std::vector<float> x(shape.x().elements()), weight(shape.weights()), sums(shape.y().elements());
  run_reference(kernels::Convert{std::ssize(x), shape.type, DType::f32, at.x, Ref::at(x.data())});
  run_reference(kernels::Convert{std::ssize(weight), shape.type, DType::f32, at.weight, Ref::at(weight.data())});
  run_reference(kernels::Convolution{wide, Ref::at(x.data()), Ref::at(weight.data()), Ref::at(sums.data())});
  const HostArray y(at.y, shape.type);
  for (int64_t i = 0; i < std::ssize(sums); ++i) y.set(i, beta == 0 ? sums[i] : sums[i] + beta * y[i]);
}

// What cuDNN would do, knowing only the descriptors and the addresses.
void run_described(const cuda::WindowDescriptors& d, const cuda::WindowCall& at) {
  using cuda::WindowWork;
  const bool pools = d.work == WindowWork::pooling || d.work == WindowWork::pooling_gradient;
  const size_t axes = d.window.size();
  if (axes != 2 && axes != 3) fail("cuDNN's windows have two or three axes");
  const bool ranks_agree = d.stride.size() == axes && d.padding.size() == axes && d.x.size() == 2 + axes &&
                           d.y.size() == 2 + axes && d.filter.size() == 2 + axes;
  if (!ranks_agree) fail("the descriptors' ranks do not match");
  kernels::WindowShape s{
      .samples = d.x[0], .channels = d.x[1], .out_channels = d.filter[0], .type = d.type, .groups = d.groups};
  bool sizes_agree = d.filter[1] * d.groups == s.channels && d.y[0] == s.samples && d.y[1] == s.out_channels;
  for (size_t i = 0; i < axes; ++i) {
    kernels::WindowAxis& axis = s.axes[3 - axes + i];
    axis = {d.x[2 + i], pools ? d.window[i] : d.filter[2 + i], d.stride[i], d.padding[i], pools ? 1 : d.dilation.at(i)};
    sizes_agree = sizes_agree && d.y[2 + i] == axis.out();
  }
  if (!sizes_agree) fail("the descriptors do not match");
  const auto fits_tf32 = [](const Ref& values, int64_t count) {
    return std::all_of(values.as<uint32_t>(), values.as<uint32_t>() + count,
                       [](uint32_t bits) { return bits % 8192 == 0; });
  };
  if (d.tensor_cores && d.type == DType::f32 &&
      !(d.work == WindowWork::weight_gradient && fits_tf32(at.x, s.x().elements()) &&
        fits_tf32(at.dy, s.y().elements())))
    fail("fp32 would be rounded to TF32");
  if (d.work != WindowWork::convolution && d.beta != (d.work == WindowWork::weight_gradient ? 1 : 0))
    fail("beta is wrong");
  if (d.work == WindowWork::weight_gradient && d.type != DType::f32) fail("a weight's gradient would be rounded");
  std::fill_n(at.workspace.memory.as<std::byte>(), d.workspace_bytes, std::byte{0xff});
  switch (d.work) {
    case WindowWork::convolution: return convolve(s, d.beta, at);
    case WindowWork::input_gradient:
      return run_reference(kernels::ConvolutionInputGradient{s, at.dy, at.weight, at.dx});
    case WindowWork::weight_gradient:
      return run_reference(kernels::ConvolutionWeightGradient{s, at.x, at.dy, at.weight});
    case WindowWork::pooling: return run_reference(kernels::Pooling{s, d.maximum, at.x, at.y});
    case WindowWork::pooling_gradient:
      return run_reference(kernels::PoolingBackward{s, d.maximum, at.x, at.y, at.dy, at.dx});
  }
}

struct EmulatingLauncher {
  EmulatedGpu gpu;
  bool backwards = false;

  template <class Functor>
  void launch(const Functor& functor, const cuda::Grid& grid) const {
    if (grid.shared_bytes > std::max(gpu.shared_bytes, 48 * KiB)) fail("a launch asks for too much shared memory");
    emulate(grid, Functor::most_threads, backwards, std::cref(functor));
  }
  int64_t resident_blocks(const auto&, const cuda::Grid&) const { return gpu.resident_blocks; }
  int64_t shared_bytes_limit() const { return gpu.shared_bytes; }
  static void zero(void* address, int64_t bytes) { std::memset(address, 0, bytes); }

  bool multiply(const cuda::Gemm& gemm) const {
    if (gemm.beside != nullptr) return gpu.has_algorithms && multiply_with_epilogue(gemm);
    if (layout_of(gemm).is_fp8()) return gpu.has_algorithms && multiply_in_fp8(gemm);
    for (int64_t batch = 0; gpu.has_algorithms && batch < gemm.batch; ++batch) multiply_column_major(gemm, batch);
    return gpu.has_algorithms;
  }
  bool windows(const cuda::WindowCall& call) const {
    if (gpu.has_algorithms) run_described(descriptors_of(call), call);
    return gpu.has_algorithms;
  }
};

class EmulatedDevice final : public Device {
 public:
  explicit EmulatedDevice(const EmulatedGpu& gpu) : launcher_{gpu} {}

  Target target() const override { return {.kind = DeviceKind::cuda}; }
  std::string description() const override { return "an emulated GPU"; }
  int64_t available_bytes() const override { return GiB; }
  int64_t available_host_bytes() const override { return GiB; }

  Allocation allocate(Pool, int64_t bytes) override {
    void* memory = std::aligned_alloc(buffer_alignment, round_up(bytes, buffer_alignment));
    return {static_cast<std::byte*>(std::memset(memory, 0, bytes)), [](std::byte* freed) { std::free(freed); }};
  }
  void reserve(int, int) override {}
  std::optional<std::string> prepare(const Kernel&) override { return std::nullopt; }
  std::unique_ptr<Communicator> connect(const Job&, CommunicatorUse) override { fail("an emulated GPU has no peers"); }
  std::unique_ptr<Marks> make_marks(int, bool) override { fail("an emulated GPU runs no programs"); }

  // Each launch reverses the order of blocks and threads, so a check's second run shows any race.
  void launch(const Kernel& bound, Stream) override {
    Kernel kernel = bound;
    if (name_of(kernel).starts_with("attention")) workspace_of(kernel)->bytes /= launcher_.gpu.workspace_divisor;
    launcher_.backwards = !launcher_.backwards;
    // Where a card would give cuDNN tiles. The blocked path stands in for it.
    const auto* backward = std::get_if<kernels::AttentionBackward>(&bound);
    if (backward != nullptr && backward->shape.sequence > 600 && cuda::AttentionTiles{*backward}.tiling.tile > 0)
      return cuda::run_in_tiles(launcher_, {*backward}, [&](const auto& tile) { cuda::run(tile, launcher_); });
    cuda::run_kernel(kernel, launcher_);
  }
  void copy(void* to, const void* from, int64_t bytes, Stream) override { std::memcpy(to, from, bytes); }
  void record(int, Stream) override {}
  void wait(int, Stream) override {}
  void synchronize() override {}

 private:
  EmulatingLauncher launcher_;
};

}  // namespace

std::unique_ptr<Device> emulated_device(const EmulatedGpu& gpu) { return std::make_unique<EmulatedDevice>(gpu); }

}  // namespace tessera::test
