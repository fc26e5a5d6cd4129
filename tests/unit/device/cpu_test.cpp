#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <tuple>

#include "catch.hpp"
#include "device/back_ends.hpp"
#include "device/cpu/onednn/matmul.hpp"
#include "device/cpu/parallel.hpp"
#include "tessera/device/reference.hpp"
#include "tessera/selftest/check_cases.hpp"
#include "tessera/selftest/communication_check.hpp"

using namespace tessera;
using namespace tessera::kernels;

namespace {

std::unique_ptr<Device> open_cpu(int threads) { return open_cpu_device({.threads = threads}, Job::world()); }

void check_passes(Device& device, const KernelCase& test) {
  const CheckResult result = check_kernel(device, test);
  INFO(test.name() << ": " << result.message);
  CHECK(result.verdict == Verdict::passed);
}

// Small whole numbers, whose products and sums are exact in any order.
std::vector<float> whole_numbers(int64_t count) {
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<float>(i * i % 7 - 3);
  return values;
}

}  // namespace

TEST_CASE("the vector code of older processors is right too", "[device]") {
  const cpu::VectorLevel best = cpu::vector_level();
  for (const cpu::VectorLevel level : {cpu::VectorLevel::baseline, cpu::VectorLevel::avx2}) {
    if (level >= best) break;
    cpu::vector_level() = level;
    const auto device = open_cpu(1);
    for (const KernelCase& test : kernel_cases(CaseSizes::awkward)) check_passes(*device, test);
  }
  cpu::vector_level() = best;
}

TEST_CASE("products of several blocks, on a grid of threads", "[device]") {
  for (const int threads : {1, 6}) {
    const auto device = open_cpu(threads);
    for (const DType type : {DType::f32, DType::bf16}) {
      for (const auto& [tokens, inputs, outputs] :
           {std::tuple{1030, 3, 1041}, {70, 800, 50}, {800, 40, 30}, {2, 70001, 2}}) {
        check_passes(*device, {check::forward_matmul(tokens, inputs, outputs, type, check::present)});
        check_passes(*device, {check::input_gradient_matmul(tokens, inputs, outputs, type)});
        check_passes(*device, {check::weight_gradient_matmul(tokens, inputs, outputs, type)});
      }
    }
  }
}

TEST_CASE("bf16 products of every form are right where pairs of terms, bands and blocks end", "[device]") {
  std::mt19937 random(5);
  const auto one_of = [&](std::initializer_list<int64_t> sizes) { return sizes.begin()[random() % sizes.size()]; };
  const cpu::VectorLevel best = cpu::vector_level();
  for (const auto& [threads, level] : {std::pair{2, cpu::VectorLevel::baseline}, {1, best}, {3, best}}) {
    cpu::vector_level() = level;
    const auto device = open_cpu(threads);
    check_passes(*device, {check::forward_matmul(14, 2048, 512, DType::bf16, check::present)});
    for (int form = 0; form < 24; ++form) {
      const int64_t terms = form % 3 == 0 ? one_of({514, 1026, 2050}) : one_of({2, 6, 7, 30, 34, 512});
      const int64_t m = one_of({1, 13, 97, 200}), n = terms < 512 ? one_of({1, 17, 257, 520}) : one_of({3, 65});
      Matmul matmul = check::weight_gradient_matmul(terms, n, m, DType::bf16);
      matmul.a_transposed = form % 2 == 1;
      matmul.b_transposed = form / 2 % 2 == 1;
      matmul.accumulate = form / 4 % 2 == 1;
      matmul.out_type = matmul.accumulate ? DType::f32 : DType::bf16;
      check_passes(*device, {matmul});
    }
  }
}

TEST_CASE("threads share a key and value head when those are few", "[device]") {
  const auto device = open_cpu(7);
  for (const AttentionShape& shape : {AttentionShape{1, 270, 2, 1, 8, DType::f32}, {1, 90, 6, 3, 8, DType::bf16}}) {
    check_passes(*device, {check::attentions(shape).front()});
    check_passes(*device, {check::attentions(shape).back()});
  }
}

TEST_CASE("attention is right wherever a sequence ends within its tiles", "[device]") {
  const auto device = open_cpu(2);
  for (const int64_t sequence : {31, 32, 33, 65, 97, 289, 321, 1100, 1330}) {
    const AttentionShape shape{
        1, sequence, sequence < 1000 ? 2 : 1, sequence < 1000 ? 2 : 1, sequence < 100 ? 70 : 6, DType::f32};
    check_passes(*device, {check::attentions(shape).front()});
    check_passes(*device, {check::attentions(shape).back()});
  }
}

TEST_CASE("a NaN among the logits reaches the loss", "[device]") {
  const auto device = open_cpu(1);
  for (const int place : {0, 31, 69}) {
    std::vector<float> logits = whole_numbers(70);
    logits[place] = std::numeric_limits<float>::quiet_NaN();
    int32_t target = 5;
    float loss = 0;
    device->launch(CrossEntropy{1, 70, 70, DType::f32, Ref::at(logits.data()), Ref::at(&target), {}, Ref::at(&loss)},
                   compute_stream);
    CHECK(std::isnan(loss));
  }
}

// In f32, which takes the same calls as bf16 and runs on any x86 processor.
#ifdef __x86_64__
TEST_CASE("oneDNN's primitives are given each form of a product rightly", "[device]") {
  constexpr int64_t m = 19, n = 23, k = 29;
  std::vector<float> a = whole_numbers(m * k), b = whole_numbers(k * n), bias = whole_numbers(n);
  const auto device = open_cpu(1);
  const Allocation space = device->allocate(Pool::device, MiB);
  cpu::OneDnnMatmuls matmuls;
  for (int form = 0; form < 12; ++form) {
    CAPTURE(form);
    std::vector<float> found = whole_numbers(m * n), expected = found;
    Matmul matmul{m,
                  n,
                  k,
                  form % 2 == 1,
                  form / 2 % 2 == 1,
                  form / 4 == 1,
                  DType::f32,
                  DType::f32,
                  Ref::at(a.data()),
                  Ref::at(b.data())};
    if (form / 4 == 2) matmul.bias = Ref::at(bias.data());
    matmul.workspace = {Ref::at(space.get()), MiB};
    matmul.c = Ref::at(expected.data());
    run_reference(matmul);
    matmul.c = Ref::at(found.data());
    REQUIRE(matmuls.prepare(matmul));
    matmuls.run(matmul);
    CHECK(found == expected);
  }
}
#endif

TEST_CASE("an error in one thread leaves the team as an exception", "[device]") {
  const auto second_fails = [](int64_t part) {
    if (part == 1) fail("part {} broke", part);
  };
  CHECK_ERROR(failed, cpu::for_parts(3, second_fails), "part 1 broke");
}

TEST_CASE("allocations are zeroed, aligned and counted, as is what else becomes resident", "[device]") {
  const auto device = open_cpu(1);
  const int64_t before = device->available_bytes();
  const auto taken = [&] { return (before - device->available_bytes() + 8 * MiB) / (16 * MiB) * 16 * MiB; };
  Allocation memory = device->allocate(Pool::host, 32 * MiB);
  CHECK(reinterpret_cast<uintptr_t>(memory.get()) % buffer_alignment == 0);
  CHECK(std::count(memory.get(), memory.get() + 5000, std::byte{0}) == 5000);
  CHECK(taken() == 32 * MiB);
  const std::vector<char> outside(64 * MiB, 1);
  CHECK(taken() == 96 * MiB);
  memory.reset();
  CHECK(taken() == 64 * MiB);
  CHECK_ERROR(failed, device->allocate(Pool::device, int64_t{1} << 60), "cannot allocate");
}

// A system test runs this on several ranks.
TEST_CASE("messages are the same in pieces", "[device][ranks]") {
  for (const int64_t piece_bytes : {3, 1000}) {
    const auto device = open_cpu_device({}, Job::world(), piece_bytes);
    const auto communicator = device->connect(Job::world(), CommunicatorUse::collectives);
    for (CommunicationCase test : communication_cases(CaseSizes::awkward)) {
      if (!test.kind && Job::world().size() == 1) continue;
      test.count = std::min(test.count, 5 * piece_bytes + 2);
      const CheckResult result =
          check_communication(*device, *communicator, Job::world(), communicator_stream(0), test);
      INFO(test.name() << " in pieces of " << piece_bytes << ": " << result.message);
      CHECK(result.verdict == Verdict::passed);
    }
  }
}
