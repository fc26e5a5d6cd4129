#include <cmath>

#include "catch.hpp"
#include "tessera/core/units.hpp"
#include "tessera/machine/kernel_time.hpp"
#include "tessera/program/collective_time.hpp"

using namespace tessera;
using namespace tessera::kernels;

namespace {

constexpr Ref some = {.slot = 0};
constexpr DType f32 = DType::f32, bf16 = DType::bf16;

Matmul matmul(int64_t m, int64_t n, int64_t k, DType type) {
  return {.m = m, .n = n, .k = k, .in_type = type, .out_type = type, .a = some, .b = some, .c = some};
}

Kernel granted(Kernel kernel, const Target& target) {
  *workspace_of(kernel) = {some, workspace_grant(kernel, target)};
  return kernel;
}

}  // namespace

TEST_CASE("A kernel takes its launch, and the slower of its products and its traffic", "[simulator]") {
  const Processor processor = {.fp32_rate = 2, .bf16_rate = 8, .memory_bandwidth = 4, .launch_seconds = 0.5};
  CHECK(kernel_seconds(matmul(10, 20, 30, f32), processor) == 6000.5);
  CHECK(kernel_seconds(matmul(10, 20, 30, bf16), processor) == 1500.5);

  Matmul outer = matmul(10, 20, 1, f32);
  outer.workspace = {some, 1000};
  CHECK(kernel_seconds(outer, processor) == 0.5 + 10 + 20 + 200);
  outer.accumulate = true;
  CHECK(kernel_seconds(outer, processor) == 0.5 + 10 + 20 + 2 * 200);

  CHECK(kernel_seconds(Embed{2, 10, 50000, {}, f32, some, some, some}, processor) == 0.5 + 2 + 20 + 20);
  CHECK(kernel_seconds(EmbedBackward{2, 10, 50000, {}, some, some, some, some}, processor) ==
        0.5 + 2 + 2 + 20 + 2 * 20);
}

TEST_CASE("The typical GPU matches kernels timed on an H100", "[simulator]") {
  const Processor h100 = typical_cluster(DeviceKind::cuda).device;
  const auto error = [&](const Kernel& kernel, double seconds) {
    return std::abs(kernel_seconds(kernel, h100) / seconds - 1);
  };
  const AttentionShape shape = {32, 1024, 12, 12, 64, bf16};
  CHECK(error(Attention{shape, some, some, some}, 154e-6) < 0.02);
  CHECK(error(AttentionBackward{shape, some, some, some, some, some}, 638e-6) < 0.02);
  CHECK(error(Activate{ActivationFunction::gelu_tanh, 1 << 27, bf16, some, some}, 4.0 * (1 << 27) / 2.7e12) < 0.02);
  const double rate = 2.0 * 32768 * 3072 * 768 / kernel_seconds(matmul(32768, 3072, 768, bf16), h100);
  CHECK((rate > 535e12 && rate < 790e12));
}

TEST_CASE("A collective moves all parts but a rank's own", "[simulator]") {
  const Link link = {.latency = 1, .bandwidth = 2};
  CHECK(collective_seconds(CollectiveKind::all_gather, 1024, 4, link) == 2 + 384);
  CHECK(collective_seconds(CollectiveKind::reduce_scatter, 1000, 5, link) == 3 + 400);
  CHECK(collective_seconds(CollectiveKind::all_reduce, 1024, 4, link) == 2 * (2 + 384));
  CHECK(collective_seconds(CollectiveKind::all_to_all, 1024, 4, link) == 1 + 384);
  CHECK(collective_seconds(CollectiveKind::shift_up, 1024, 4, link) == 1 + 512);
  CHECK(collective_seconds(CollectiveKind::all_reduce, 1024, 1, link) == 0);
}

TEST_CASE("A group uses the port of each member that it has on a node", "[simulator]") {
  const Cluster cluster = {.node_devices = 4, .within_node = {1, 100}, .between_nodes = {10, 5}};
  const auto gather = [&](int members, int stride) {
    return collective_seconds(CollectiveKind::all_gather, 1600, members, stride, cluster);
  };
  CHECK(gather(4, 1) == 2 + 1200.0 / 100);
  CHECK(gather(2, 4) == 10 + 800.0 / 5);
  CHECK(gather(4, 2) == 1 + 10 + 1200.0 / (2 * 5));
  CHECK(gather(8, 1) == 2 + 10 + 1400.0 / (4 * 5));
  // The second node's one member carries every ring.
  CHECK(gather(5, 1) == 2 + 10 + 1280.0 / 5);
  // Half of each rank's parts leave its node.
  CHECK(collective_seconds(CollectiveKind::all_to_all, 1600, 8, 1, cluster) == 10 + 800.0 / 5);
  CHECK(collective_seconds(CollectiveKind::shift_down, 1600, 8, 1, cluster) == 10 + 1600.0 / 5);
}

TEST_CASE("MPI's sums add to a reduction's time", "[simulator]") {
  const Cluster cluster = {
      .device = {.all_reduce_bandwidth = 8, .reduce_scatter_bandwidth = 4}, .node_devices = 2, .within_node = {0, 2}};
  CHECK(collective_seconds(CollectiveKind::all_gather, 64, 2, 1, cluster) == 16);
  CHECK(collective_seconds(CollectiveKind::reduce_scatter, 64, 2, 1, cluster) == 16 + 16);
  CHECK(collective_seconds(CollectiveKind::all_reduce, 64, 2, 1, cluster) == 32 + 8);
}

TEST_CASE("Thin products, narrow heads and short sequences fall short of the product rate", "[simulator]") {
  const Processor processor = {.fp32_rate = 64, .bf16_rate = 256, .memory_bandwidth = 1e30, .operand_bandwidth = 2};
  CHECK(kernel_seconds(matmul(10, 20, 32, f32), processor) == 200 + 2 * (320 + 640 + 200));
  const auto rate = [](const Processor& any, int64_t sequence, int64_t width, DType type) {
    const Kernel kernel = Attention{{1, sequence, 1, 1, width, type}, some, some, some};
    return work_of(kernel).matmul_operations / kernel_seconds(kernel, any);
  };
  Processor cpu = processor;
  cpu.kind = DeviceKind::cpu;
  CHECK(std::abs(rate(cpu, 1024, 64, f32) / 64 - 1) < 1e-9);
  CHECK(std::abs(rate(cpu, 1024, 32, f32) / (64 * 2.0 / 3) - 1) < 1e-9);
  CHECK(std::abs(rate(cpu, 128, 64, f32) / (64 * 1.125 / 2) - 1) < 1e-9);
  CHECK(std::abs(rate(processor, 1024, 64, bf16) / 256 - 1) < 1e-9);
  CHECK(std::abs(rate(cpu, 1024, 64, bf16) / 64 - 1) < 1e-9);
}

TEST_CASE("Caches and arithmetic count where a processor has figures for them", "[simulator]") {
  const Processor cached = {.memory_bandwidth = 1, .cache_bytes = 120, .cache_bandwidth = 4};
  constexpr Ref other = {.slot = 1};
  CHECK(kernel_seconds(Add{10, f32, f32, some, other, some}, cached) == 60 + 60.0 / 4);
  CHECK(kernel_seconds(Add{10, f32, f32, some, some, other}, cached) > 60 + 60.0 / 4 + 30);
  CHECK(kernel_seconds(Zero{40, some}, cached) == 80);
  CHECK(std::abs(kernel_seconds(Activate{ActivationFunction::gelu_tanh, 10, f32, some, other},
                                {.memory_bandwidth = 2, .vector_rate = 10}) /
                     50 -
                 1) < 1e-9);
}

TEST_CASE("A convolution takes the time of its product, with channels padded to whole vectors", "[simulator]") {
  const Processor processor = {.fp32_rate = 2, .memory_bandwidth = 1e30, .kind = DeviceKind::cpu};
  const auto seconds = [&](int64_t out_channels) {
    return kernel_seconds(Convolution{{2, 16, out_channels, {{8, 3, 1, 1}, {8, 3, 1, 1}}, f32}, some, some, some},
                          processor);
  };
  CHECK(seconds(32) == 2 * 64 * 16 * 32 * 9);
  CHECK(seconds(17) == seconds(32));
}

TEST_CASE("A GPU forms a bf16 convolution's weight gradient in TF32, and a CPU in bf16", "[simulator]") {
  const WindowShape shape = {2, 16, 32, {{8, 3, 1, 1}, {8, 3, 1, 1}}, bf16};
  const Kernel gradient = ConvolutionWeightGradient{shape, some, some, some};
  constexpr double operations = 2 * 2 * 64 * 16 * 32 * 9, elements = 2 * 64 * (16 + 32);
  Processor processor = {.fp32_rate = 2, .bf16_rate = 8, .memory_bandwidth = 4, .launch_seconds = 1};
  CHECK(kernel_seconds(gradient, processor) == 3 + elements * (2 + 4) / 4 + operations / 4);
  CHECK(kernel_seconds(Convolution{shape, some, some, some}, processor) == 1 + operations / 8);
  processor.kind = DeviceKind::cpu;
  CHECK(kernel_seconds(gradient, processor) == 1 + operations / 8);
}

TEST_CASE("Attention is blocked where determinism leaves its fused pass no workspace", "[simulator]") {
  const Processor h100 = typical_cluster(DeviceKind::cuda).device;
  constexpr Target exact = {DeviceKind::cuda, 1, true}, loose = {DeviceKind::cuda, 1, false};
  const auto backward = [](int64_t sequence, int64_t heads, int64_t kv_heads, Ref positions = some) -> Kernel {
    return AttentionBackward{
        {1, sequence, heads, kv_heads, 128, bf16}, some, some, some, some, some, {}, {.positions = positions}};
  };
  // Packed rows of Llama 3 8B and 70B, and of one head, whose fused pass needs less workspace than its blocked one.
  for (const Kernel& kernel : {backward(32768, 32, 8), backward(16384, 64, 8), backward(65536, 1, 1)}) {
    CHECK(runs_blocked(kernel, exact));
    CHECK(!runs_blocked(kernel, loose));
    CHECK(!runs_blocked(kernel, Target{}));
    CHECK(kernel_seconds(granted(kernel, loose), h100) == kernel_seconds(kernel, h100));
    CHECK(kernel_seconds(granted(kernel, exact), h100) > 3 * kernel_seconds(kernel, h100));
  }
  for (const Kernel& kernel :
       {backward(16384, 32, 8), backward(128, 1, 1), backward(131072, 32, 8, {}), backward(16384, 64, 8, {}),
        Kernel{Attention{{1, 131072, 32, 8, 128, bf16}, some, some, some}}}) {
    CHECK(!runs_blocked(kernel, exact));
    CHECK(kernel_seconds(granted(kernel, exact), h100) == kernel_seconds(kernel, h100));
  }
}

TEST_CASE("Blocked attention takes its blocks' launches and traffic", "[simulator]") {
  // Two heads of four blocks, each of 256 queries that see all 1,024 keys.
  const AttentionShape shape = {1, 1024, 2, 2, 8, f32};
  Attention forward{shape, some, some, some};
  AttentionBackward backward{shape, some, some, some, some, some};
  forward.form.causal = backward.form.causal = false;
  const Processor launches = {.fp32_rate = INFINITY, .memory_bandwidth = INFINITY, .launch_seconds = 1};
  CHECK(kernel_seconds(forward, launches) == 1 + 8 * 3);
  CHECK(kernel_seconds(backward, launches) == 1 + 8 * 6);
  const Processor memory = {.fp32_rate = INFINITY, .memory_bandwidth = 4};
  constexpr double scores = 256 * 1024, keys = 1024 * 8, queries = 256 * 8;
  CHECK(kernel_seconds(forward, memory) == 8 * (5 * scores + 2 * (keys + queries)) / 0.75);
  CHECK(kernel_seconds(backward, memory) == 8 * (9 * scores + 7 * keys + 5 * queries) / 0.75);
}

TEST_CASE("Blocked attention in fp32 is near the 12 to 14 TFLOP/s timed on an H100", "[simulator]") {
  const AttentionShape shape = {32, 1024, 12, 12, 64, f32};
  for (const Kernel& kernel :
       {Kernel{Attention{shape, some, some, some}}, Kernel{AttentionBackward{shape, some, some, some, some, some}}}) {
    const double rate =
        work_of(kernel).matmul_operations / kernel_seconds(kernel, typical_cluster(DeviceKind::cuda).device);
    CAPTURE(rate);
    CHECK((rate > 12e12 && rate < 15e12));
  }
}

TEST_CASE("A gather waits for every hop of its ring, and a sum only for its tree", "[simulator]") {
  const Cluster cluster = {
      .node_devices = 4, .within_node = {3, 1}, .between_nodes = {10, 1}, .hop_within_node = 1, .hop_between_nodes = 2};
  CHECK(collective_seconds(CollectiveKind::all_gather, 0, 4, 1, cluster) == 2 * 3);
  CHECK(collective_seconds(CollectiveKind::all_gather, 0, 64, 1, cluster) == 48 + 15 * 2);
  CHECK(collective_seconds(CollectiveKind::reduce_scatter, 0, 64, 4, cluster) == 63 * 2);
  CHECK(collective_seconds(CollectiveKind::all_reduce, 0, 64, 1, cluster) == 2 * (2 * 3 + 4 * 10));
}

TEST_CASE("Messages have a rate of their own where the cluster gives one", "[simulator]") {
  Cluster cluster = {.node_devices = 2, .within_node = {1, 100}, .between_nodes = {10, 8}};
  CHECK(message_link(cluster, false, true).seconds(400) == 1 + 4);
  CHECK(message_link(cluster, true).seconds(400) == 10 + 50);
  cluster.messages_within_node = 50;
  cluster.messages_between_nodes = 4;
  CHECK(message_link(cluster, false).seconds(400) == 1 + 8);
  CHECK(message_link(cluster, false, true).seconds(400) == 1 + 100);
  CHECK(message_link(cluster, true).seconds(400) == 10 + 100);
  CHECK(collective_seconds(CollectiveKind::shift_up, 400, 2, 1, cluster) == 1 + 8);
  cluster.within_node.bandwidth = 10;
  CHECK(message_link(cluster, false).seconds(400) == 1 + 40);
  cluster.device.kind = DeviceKind::cpu;
  CHECK(message_link(cluster, false, true).seconds(400) == 1 + 8);
}

TEST_CASE("Kernels stretch for pending messages, and to the slowest device's pace", "[simulator]") {
  Cluster cluster = {.device = {.collective_share = 0.25, .message_share = 0.5, .speed_spread = 0.1}};
  CHECK(compute_stretch(cluster, 1, false) == 1);
  CHECK(compute_stretch(cluster, 1, true) == 2);
  // The expected maxima of 8 and of 512 normal numbers.
  CHECK(std::abs(compute_stretch(cluster, 8, false) - 1.142) < 0.01);
  CHECK(std::abs(compute_stretch(cluster, 512, false) - 1.304) < 0.01);
  cluster.device.kind = DeviceKind::cpu;
  CHECK((collective_share(cluster) == 0 && message_share(cluster) == 0));
}

TEST_CASE("NCCL's memory follows its connections", "[simulator]") {
  CHECK(communicator_bytes(DeviceKind::cuda, 2, false) == 320 * MiB);
  CHECK(communicator_bytes(DeviceKind::cuda, 512, false) == 464 * MiB);
  CHECK(communicator_bytes(DeviceKind::cuda, 4, true) == 480 * MiB);
  CHECK(communicator_bytes(DeviceKind::cuda, 35, true) == 96 * MiB);
  CHECK(communicator_bytes(DeviceKind::cuda, 1, false) == 0);
  CHECK(communicator_bytes(DeviceKind::cpu, 8, false) + all_to_all_peer_bytes(DeviceKind::cpu) == 0);
  // An all-to-all on eight H100s is reported to take 3.28 GB.
  CHECK(std::abs(7.0 * all_to_all_peer_bytes(DeviceKind::cuda) / 3.28e9 - 1) < 0.01);
}

TEST_CASE("A save is bound by its nodes, or else by the file system", "[simulator]") {
  CHECK(save_seconds({}, 80'000'000'000, 4) == 20);
  CHECK(save_seconds({}, 80'000'000'000, 400) == 4);
  CHECK(save_seconds({.node_storage_bandwidth = 40e9}, 80'000'000'000, 1) == 2);
  constexpr Cluster given = {.node_storage_bandwidth = 10, .storage_bandwidth = 25};
  CHECK(save_seconds(given, 100, 2) == 5);
  CHECK(save_seconds(given, 100, 3) == 4);
}
