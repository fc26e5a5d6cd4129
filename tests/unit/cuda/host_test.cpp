#include <cstdlib>
#include <numeric>

#include "catch.hpp"
#include "device/cuda/attention/attention_blocks.hpp"
#include "device/cuda/attention/attention_slices.hpp"
#include "device/cuda/cublas/gemm_admission.hpp"
#include "device/cuda/gpu_choice.hpp"
#include "device/cuda/pinned_pieces.hpp"
#include "device/cuda/shared_library.hpp"
#include "tessera/core/units.hpp"
#include "tessera/selftest/kernel_check.hpp"

namespace tessera::cuda {
namespace {

using kernels::AttentionShape;

// Sets a variable, or with a null value removes it, until the end of the scope.
class Variable {
 public:
  Variable(const char* name, const char* value) : name_(name) {
    if (const char* before = std::getenv(name)) before_ = before;
    set(value);
  }
  ~Variable() { set(before_ ? before_->c_str() : nullptr); }

 private:
  void set(const char* value) const { value != nullptr ? setenv(name_, value, 1) : unsetenv(name_); }

  const char* name_;
  std::optional<std::string> before_;
};

bool gave_gpus(const char* visible, const char* step, const char* job) {
  const Variable first("CUDA_VISIBLE_DEVICES", visible);
  const Variable second("SLURM_STEP_GPUS", step);
  const Variable third("SLURM_JOB_GPUS", job);
  return launcher_gave_gpus();
}

bool mentions(const std::string& text, const char* fragment) { return text.find(fragment) != std::string::npos; }

// The byte offsets from `base` at which cuDNN finds a port's elements, by sample, head, position and element.
std::vector<int64_t> offsets_seen(const AttentionSlice& slice, const AttentionOperands& operands, Port port,
                                  const Ref& base) {
  const TensorView view = view_of(slice, port);
  const int64_t element_bytes = size_of(port == Port::statistics ? DType::f32 : DType::bf16);
  const int64_t elements = std::accumulate(view.extents.begin(), view.extents.end(), int64_t{1}, std::multiplies());
  std::vector<int64_t> offsets;
  for (int64_t index = 0; index < slice.count(); ++index) {
    const auto* start = static_cast<std::byte*>(addresses_of(slice, index, operands)[static_cast<int>(port)]);
    for (int64_t element = 0; element < elements; ++element) {
      int64_t offset = 0;
      int64_t rest = element;
      for (int axis = 3; axis >= 0; rest /= view.extents[axis--])
        offset += rest % view.extents[axis] * view.strides[axis];
      offsets.push_back(start - base.as<std::byte>() + offset * element_bytes);
    }
  }
  return offsets;
}

// The same for some heads of a bf16 tensor [samples, sequence, all_heads, head_width].
std::vector<int64_t> packed_offsets(const AttentionShape& shape, int64_t all_heads, Range heads) {
  std::vector<int64_t> offsets;
  for (int64_t sample = 0; sample < shape.samples; ++sample) {
    for (int64_t head = heads.begin; head < heads.end; ++head) {
      for (int64_t token = sample * shape.sequence; token < (sample + 1) * shape.sequence; ++token) {
        for (int64_t i = 0; i < shape.head_width; ++i)
          offsets.push_back(2 * ((token * all_heads + head) * shape.head_width + i));
      }
    }
  }
  return offsets;
}

}  // namespace

TEST_CASE("The survey tells apart the reasons why no GPU is usable", "[cuda]") {
  CHECK(mentions(judge({0, 13000, "insufficient driver", {}}, false).reason, "no NVIDIA driver"));
  CHECK(
      mentions(judge({12040, 13010, "insufficient driver", {}}, false).reason, "CUDA 12.4, and this build needs 13.0"));
  CHECK(mentions(judge({13000, 13000, "not yet initialized", {}}, false).reason, "not yet initialized"));
  CHECK(mentions(judge({13000, 13010, "", {}}, false).reason, "no GPU is visible"));
  CHECK_FALSE(judge({13000, 13000, "", {}}, false).given);
  CHECK(judge({0, 13000, "", {}}, true).given);

  const GpuSurvey old_card = judge({13000, 13000, "", {90, 75}}, false);
  CHECK(mentions(old_card.reason, "sm_75"));
  CHECK(old_card.given);
  CHECK(old_card.usable == 0);
  CHECK(judge({13000, 13010, "", {80, 120}}, false).usable == 2);
}

TEST_CASE("A job was given GPUs if its environment names some and does not hide them", "[cuda]") {
  CHECK_FALSE(gave_gpus(nullptr, nullptr, nullptr));
  CHECK(gave_gpus("0", nullptr, nullptr));
  CHECK(gave_gpus(nullptr, "0,1", nullptr));
  CHECK(gave_gpus(nullptr, nullptr, "3"));
  for (const char* hidden : {"", "-1", "NoDevFiles"}) CHECK_FALSE(gave_gpus(hidden, "0", "0"));
}

TEST_CASE("Each rank takes its own GPU, and sharing one must be intended", "[cuda]") {
  CHECK(choose_gpu(1, 3) == 0);
  CHECK(choose_gpu(8, 3) == 3);
  CHECK(choose_gpu(2, 3) == 1);

  const std::vector<GpuClaim> apart = {{4, "a"}, {5, "b"}};
  const std::vector<GpuClaim> crowded = {{4, "a"}, {5, "b"}, {6, "a"}, {7, "b"}};
  CHECK_FALSE(check_sharing(apart, false));
  CHECK_FALSE(check_sharing(apart, true));
  CHECK(check_sharing(crowded, true));
  CHECK_ERROR(bad_input, check_sharing(crowded, false), "ranks 4 and 6", "4 ranks on 2 GPUs", "--ntasks-per-node=2",
              "ppr:2:node", "--gpus-per-node=4", "run.share_gpu");
}

TEST_CASE("GPUs that no rank takes are reported", "[cuda]") {
  const std::vector<GpuClaim> node = {{4, "a"}, {5, "b"}};
  CHECK(idle_gpus(node, 2).empty());
  CHECK(idle_gpus(node, 1).empty());  // Each rank sees only its own.
  CHECK(idle_gpus(node, 8).starts_with("the node of rank 4 leaves 6 of its 8 GPUs idle"));
}

TEST_CASE("No copy spans two pieces of a pinned arena", "[cuda]") {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): they are never read.
  const auto at = [](int64_t address) { return reinterpret_cast<const void*>(address); };
  std::vector<std::pair<int64_t, int64_t>> stretches;
  for_pinned_pieces(at(16 * GiB - 10), at(48 * GiB - 30), 16 * GiB + 20,
                    [&](int64_t offset, int64_t bytes) { stretches.emplace_back(offset, bytes); });
  CHECK(stretches ==
        std::vector<std::pair<int64_t, int64_t>>{{0, 10}, {10, 20}, {30, 16 * GiB - 20}, {16 * GiB + 10, 10}});
}

TEST_CASE("NCCL's settings follow determinism and sharing", "[cuda]") {
  CHECK(nccl_defaults({.deterministic = false}) ==
        std::map<std::string, std::string>{{"NCCL_LAUNCH_ORDER_IMPLICIT", "1"}, {"NCCL_RAS_ENABLE", "0"}});
  CHECK(nccl_defaults({.deterministic = true}).at("NCCL_NVLS_ENABLE") == "0");
  const auto one_node = nccl_defaults({.rank = 0, .sharing = true, .one_node = true});
  const auto several = nccl_defaults({.rank = 1, .sharing = true, .one_node = false});
  CHECK(one_node.at("NCCL_HOSTID") != several.at("NCCL_HOSTID"));
  CHECK(one_node.at("NCCL_SOCKET_IFNAME") == "lo");
  CHECK_FALSE(several.contains("NCCL_SOCKET_IFNAME"));
}

TEST_CASE("A missing library or function is refused by name", "[cuda]") {
  CHECK_ERROR(bad_input, SharedLibrary("libtessera-absent.so.7"), "libtessera-absent.so.7", "LD_LIBRARY_PATH");
  const SharedLibrary library("libm.so.6");
  CHECK(reinterpret_cast<double (*)(double)>(library.symbol("cbrt"))(8) == 2);
  CHECK_ERROR(bad_input, library.symbol("absent_function"), "libm.so.6", "absent_function");
}

TEST_CASE("cuDNN's slices and strides find every head in the packed tensors", "[cuda]") {
  const AttentionShape shape{4, 4, 12, 4, 8, DType::bf16};
  std::vector<std::byte> memory(5 * shape.qkv().bytes());
  const auto part = [&](int index) { return Ref::at(memory.data() + index * shape.qkv().bytes()); };
  const AttentionOperands k{shape, part(0), part(1), part(2), part(3), part(4)};
  std::vector<int64_t> statistics(shape.tokens() * shape.heads);
  for (int64_t i = 0; i < std::ssize(statistics); ++i) statistics[i] = 4 * i;

  for (const AttentionSlice& slice : {AttentionSlice{shape, 4, 4}, {shape, 2, 4}, {shape, 1, 2}, {shape, 1, 1}}) {
    const auto matches = [&](Port port, const Ref& base, int64_t all_heads, Range heads) {
      return offsets_seen(slice, k, port, base) == packed_offsets(shape, all_heads, heads);
    };
    CAPTURE(slice.samples, slice.kv_heads);
    CHECK(matches(Port::query, k.qkv, 20, {0, 12}));
    CHECK(matches(Port::key, k.qkv, 20, {12, 16}));
    CHECK(matches(Port::value, k.qkv, 20, {16, 20}));
    CHECK(matches(Port::dquery, k.dqkv, 20, {0, 12}));
    CHECK(matches(Port::dkey, k.dqkv, 20, {12, 16}));
    CHECK(matches(Port::dvalue, k.dqkv, 20, {16, 20}));
    CHECK(matches(Port::out, k.out, 12, {0, 12}));
    CHECK(matches(Port::dout, k.dout, 12, {0, 12}));
    CHECK(offsets_seen(slice, k, Port::statistics, k.statistics) == statistics);
  }
}

TEST_CASE("A fused slice shrinks over samples, then over key heads, in equal parts", "[cuda]") {
  const AttentionSlice whole{{12, 64, 8, 4, 64, DType::bf16}, 12, 4};
  const auto size_within = [&](int64_t granted) {
    const AttentionSlice slice = shrink(whole, 4800, granted).value_or(AttentionSlice{});
    return std::pair<int, int>(slice.samples, slice.kv_heads);
  };
  CHECK(size_within(4799) == std::pair(6, 4));
  CHECK(size_within(2000) == std::pair(4, 4));
  CHECK(size_within(399) == std::pair(1, 2));
  CHECK(size_within(100) == std::pair(1, 1));
  CHECK(size_within(99) == std::pair(0, 0));
}

TEST_CASE("At any sequence length, a fused slice is the largest whose statistics stay aligned", "[cuda]") {
  const auto size_within = [](int64_t sequence, int64_t heads, int64_t granted) {
    const AttentionSlice whole{{12, sequence, heads, 3, 64, DType::bf16}, 12, 3};
    const AttentionSlice slice = shrink(whole, 3600, granted).value_or(AttentionSlice{});
    return std::pair<int, int>(slice.samples, slice.kv_heads);
  };
  CHECK(size_within(63, 3, 1800) == std::pair(4, 3));
  CHECK(size_within(63, 3, 1199) == std::pair(0, 0));
  CHECK(size_within(62, 3, 1199) == std::pair(2, 3));
  CHECK(size_within(63, 6, 1800) == std::pair(6, 3));
  CHECK(size_within(63, 12, 299) == std::pair(1, 1));
}

TEST_CASE("The self-test grants some attention so little that it is sliced by key head", "[cuda]") {
  int sliced = 0;
  for (const KernelCase& test : kernel_cases(CaseSizes::awkward)) {
    const auto* k = std::get_if<kernels::AttentionBackward>(&test.kernel);
    if (k == nullptr || !test.gpu_workspace_bytes) continue;
    CAPTURE(test.name());
    CHECK(fusion_obstacle(*k).empty());
    // cuDNN holds at least the queries' gradients in fp32.
    const int64_t needed = k->shape.tokens() * k->shape.out_width() * size_of(DType::f32);
    const auto slice = shrink({k->shape, k->shape.samples, k->shape.kv_heads}, needed, *test.gpu_workspace_bytes);
    sliced += slice && slice->kv_heads < k->shape.kv_heads ? 1 : 0;
  }
  CHECK(sliced == 2);
}

TEST_CASE("A product with few results is tuned only where bits need not repeat", "[cuda]") {
  const auto tuned = [](int64_t m, int64_t n, int64_t k, bool deterministic) {
    kernels::Matmul gemm{m, n, k};
    gemm.workspace.bytes = cuda_workspace_grant(gemm, {DeviceKind::cuda, 1, deterministic});
    return may_tune(gemm_of(gemm), deterministic);
  };
  CHECK(tuned(1024, 512, 4096, true));
  CHECK_FALSE(tuned(1023, 512, 4096, true));
  CHECK(tuned(1023, 512, 4096, false));
  CHECK_FALSE(tuned(1024, 512, 8, true));
  CHECK_FALSE(tuned(1024, 512, 8, false));
}

TEST_CASE("A deterministic job admits the algorithms that give the bits of the first that ran", "[cuda]") {
  using Results = std::vector<std::optional<Digest>>;
  const Digest one{1, 2}, other{1, 3};
  const Results results = {one, other, std::nullopt, one, other};
  CHECK(admitted_algorithms(results, true) == std::vector{0, 3});
  CHECK(admitted_algorithms(results, false) == std::vector{0, 1, 3, 4});
  CHECK(admitted_algorithms(Results{std::nullopt, other, one, other}, true) == std::vector{1, 3});
  CHECK(admitted_algorithms(Results(2), true).empty());
}

TEST_CASE("Algorithm 66 never runs with a split that does not divide the sum", "[cuda]") {
  const std::vector<Suggestion> unsplit = {{66, 1}, {21, 1}};
  for (const bool transposed : {false, true}) {
    const GemmLayout layout = layout_of({.m = 35, .n = 70, .k = 48, .a = {.transposed = transposed}});
    const auto sound = [&](const std::vector<Suggestion>& first) {
      return sound_algorithms(layout, [&](bool may_split) { return may_split ? first : unsplit; });
    };
    CHECK(sound({{66, 5}, {66, 3}, {21, 5}, {66, 7}, {66, 1}, {66, 0}}) == std::vector{1, 2, 4, 5});
    CHECK(sound({{66, 5}}) == std::vector{0, 1});
    CHECK(sound({}).empty());
  }
}

TEST_CASE("What cuDNN cannot fuse is named", "[cuda]") {
  CHECK(fusion_obstacle({.shape = {2, 17, 4, 2, 64, DType::bf16}}).empty());
  CHECK(mentions(fusion_obstacle({.shape = {2, 17, 4, 2, 64, DType::f32}}), "bf16"));
  CHECK(mentions(fusion_obstacle({.shape = {2, 17, 4, 2, 20, DType::bf16}}), "not 20"));
  CHECK(mentions(fusion_obstacle({.shape = {2, 17, 4, 2, 264, DType::bf16}}), "not 264"));
  CHECK(mentions(fusion_obstacle({.shape = {2, 1, 4, 2, 64, DType::bf16}}), "position"));
  alignas(16) std::array<BFloat16, 2> data{};
  CHECK(mentions(fusion_obstacle({.shape = {2, 17, 4, 2, 64, DType::bf16}, .dout = Ref::at(&data[1])}), "16-byte"));
}

TEST_CASE("Attention's grant is bounded, and lets both paths run", "[cuda]") {
  const auto grant = [](const AttentionShape& shape, bool deterministic) {
    return cuda_workspace_grant(kernels::AttentionBackward{shape}, {DeviceKind::cuda, 1, deterministic});
  };
  // The deterministic algorithm holds two bytes for each score.
  const AttentionShape gpt2{32, 1024, 12, 12, 64, DType::bf16};
  CHECK(grant(gpt2, true) > 2 * gpt2.tokens() * gpt2.heads * gpt2.sequence);
  CHECK(grant(gpt2, false) < 256 * MiB);
  CHECK(grant({4096, 4096, 32, 8, 128, DType::bf16}, true) < GiB + MiB);

  const AttentionShape shape{3, 2050, 4, 2, 64, DType::f32};
  std::vector<std::byte> memory(grant(shape, true));
  const AttentionBlocks blocks({shape}, {Ref::at(memory.data()), std::ssize(memory)}, true);
  CHECK(blocks.of_group({0, 3}, 0).front().queries == Range{0, 256});
  CHECK_ERROR(failed, AttentionBlocks({shape}, {Ref::at(memory.data()), 4096}, true), "workspace");
}

}  // namespace tessera::cuda
