#include <algorithm>
#include <array>
#include <cmath>

#include "check_staging.hpp"
#include "single_outputs.hpp"
#include "tessera/core/random.hpp"
#include "tessera/kernels/fp8_scalar.hpp"

namespace tessera {
namespace {

// By slot, in elements. Primes, so that no two rows of an operand, and no two operands, fall into step.
constexpr std::array<int64_t, 12> periods = {16381, 16369, 16363, 16361, 16349, 16339,
                                             16333, 16319, 16301, 16273, 16267, 16253};
constexpr int64_t fewest_samples = 3, most_samples = 512;

// Returns the largest error, over the size of the element and of its terms.
double compare_samples(check::StagedKernel& staged, const Operand& operand, const check::SingleOutputs& outputs,
                       int64_t terms) {
  const int64_t elements = operand.elements.count;
  // The first and the last element, where tiles are ragged, and then any.
  std::vector<int64_t> indices = {0, elements - 1};
  while (std::ssize(indices) < std::clamp(terms / outputs.terms, fewest_samples, most_samples)) {
    const RandomWords bits = random_words(elements, std::ssize(indices), 0);
    indices.push_back(((int64_t{bits.word[0]} << 30) ^ bits.word[1]) % elements);
  }
  std::vector<check::TermSum> expected(indices.size());
#pragma omp parallel for schedule(dynamic)
  for (size_t sample = 0; sample < indices.size(); ++sample) expected[sample] = outputs.at(indices[sample]);
  double largest = 0;
  for (size_t sample = 0; sample < indices.size(); ++sample) {
    const double found = staged.element(operand.ref.slot, operand.elements.type, indices[sample]);
    const auto [value, squares] = expected[sample];
    // The last term is for an element whose few terms are all tiny, beside operands of about 1.
    const double error = std::abs(found - value) / (std::abs(value) + std::sqrt(squares) + 0.05);
    if (!(error <= outputs.tolerance))
      fail("{}[{}] is {:.8g}, not {:.8g}", operand.name, indices[sample], found, value);
    largest = std::max(largest, error);
  }
  return largest;
}

}  // namespace

bool can_check_samples(const Kernel& kernel) { return !check::single_outputs(kernel, {}).empty(); }

CheckResult check_samples(Device& device, const KernelCase& test, int64_t terms) {
  using namespace check;
  CheckResult result;
  try {
    StagedKernel staged(device, test);
    std::vector<Bytes> blocks = random_operands(test, periods.front() * size_of(DType::f32));
    std::vector<Repeated> reals(blocks.size());
    Kernel kernel = with_slots(test.kernel, test.in_place);
    const std::vector<Operand> operands = operands_of(kernel);
    rewrite_operands(kernel, [&](const Operand& operand) {
      const int slot = operand.ref.slot;
      if (operand.elements.content == Content::real) {
        const int64_t count = std::min(operand.elements.count, periods.at(slot));
        blocks[slot].resize(count * size_of(operand.elements.type));
        const HostArray values(blocks[slot].data(), operand.elements.type);
        for (int64_t index = 0; index < count; ++index) reals[slot].block.push_back(static_cast<float>(values[index]));
      }
      if (operand.elements.content == Content::fp8) {
        blocks[slot].resize(periods.at(slot));
        for (const std::byte code : blocks[slot])
          reals[slot].block.push_back(scalar::from_e4m3(static_cast<uint8_t>(code)));
      }
      return Ref{.slot = slot, .address = blocks[slot].data()};
    });
    staged.upload(blocks);
    result.choice = staged.prepare().value_or("");
    staged.upload(blocks);
    staged.run(1);
    result.path = staged.fast_path();
    staged.require_no_overrun();
    const std::vector<SingleOutputs> list = single_outputs(kernel, reals);
    for (const SingleOutputs& outputs : list) {
      result.error = std::max(
          result.error, compare_samples(staged, operands[outputs.operand.slot], outputs, terms / std::ssize(list)));
    }
  } catch (const std::exception& error) {
    result.verdict = Verdict::failed;
    result.message = error.what();
  }
  return result;
}

}  // namespace tessera
