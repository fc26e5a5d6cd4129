#include "tessera/selftest/kernel_check.hpp"

#include <xxhash.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "cases/checks.hpp"
#include "check_staging.hpp"

namespace tessera {
namespace {

using namespace check;

Tolerance tolerance_of(const KernelCase& test, DType output, int64_t summed_blocks) {
  // Every rounding recurs in each equal block, so an fp32 sum of them drifts. Such a case is about indexing, and its
  // limit is a quarter of what losing one block would cost.
  if (summed_blocks > 1) {
    const double error = 0.25 / static_cast<double>(summed_blocks);
    return {error, 16 * error};
  }
  const Tolerance tight = std::visit(
      [&]<class K>(const K& k) {
        const auto own = checks_of<K>().tolerance;
        return own != nullptr ? own(k, test, output) : usual_tolerance(output);
      },
      test.kernel);
  if (!test.any_sizes || tight.norm == 0) return tight;
  // Terms of about 1 can cancel altogether, as in the gradient of a norm over two features.
  return {std::max(4 * tight.norm, 2.5e-4), std::max(4 * tight.element, 4e-3), 4e-6};
}

// Returns the error by norm.
double compare(const char* name, const HostArray& found, const HostArray& expected, int64_t count,
               Tolerance tolerance) {
  double squares = 0, error_squares = 0;
#pragma omp parallel for reduction(+ : squares, error_squares) if (count > 16384)
  for (int64_t i = 0; i < count; ++i) {
    if (std::isinf(expected[i])) continue;
    squares += expected[i] * expected[i];
    const double difference = found[i] - expected[i];
    if (!(std::abs(difference) <= tolerance.ignored)) error_squares += difference * difference;
  }
  const double error = error_squares == 0 ? 0 : std::sqrt(error_squares / squares);
  const double typical = std::sqrt(squares / static_cast<double>(count));
  int64_t wrong = 0, first = count;
#pragma omp parallel for reduction(+ : wrong) reduction(min : first) if (count > 16384)
  for (int64_t i = 0; i < count; ++i) {
    const double allowed = std::isinf(expected[i]) ? 0 : tolerance.element * (std::abs(expected[i]) + typical);
    if (found[i] == expected[i] || std::abs(found[i] - expected[i]) <= std::max(allowed, tolerance.ignored)) continue;
    ++wrong;
    first = std::min(first, i);
  }
  if (wrong > 0) {
    fail("{}[{}] is {:.8g}, not {:.8g}; {} of {} elements are wrong, and the error by norm is {:.1e}", name, first,
         found[first], expected[first], wrong, count, error);
  }
  if (error > tolerance.norm) fail("{} has an error of {:.1e} by norm, above {:.1e}", name, error, tolerance.norm);
  return error;
}

class Trial {
 public:
  Trial(Device& device, const KernelCase& test)
      : test_(test),
        kernel_(with_slots(test.kernel, test.in_place)),
        inputs_(random_operands(test, std::numeric_limits<int64_t>::max())),
        staged_(device, test) {
    fill_saved_values(bound_to(kernel_, inputs_));
    expected_ = inputs_;
    run_reference(bound_to(kernel_, expected_));
    // An in-place input gives way to its output, which comes later.
    for (const Operand& operand : operands_of(kernel_)) operands_.insert_or_assign(operand.ref.slot, operand);
    for (const auto& [slot, operand] : operands_) blocks_ = std::max(blocks_, staged_.repeats(slot, operand.bytes));
    staged_.upload(inputs_);
  }

  std::string prepare() { return staged_.prepare().value_or(""); }

  double first_run(std::string& path) {
    run();
    path = staged_.fast_path();
    staged_.require_no_overrun();
    double error = 0;
    for (const auto& [slot, operand] : operands_) {
      Bytes found = staged_.download(slot, operand.bytes);
      hashes_[slot] = XXH3_64bits(found.data(), found.size());
      error = std::max(error, check_operand(operand, found));
    }
    return error;
  }

  void second_run() {
    run();
    staged_.require_no_overrun();
    for (const auto& [slot, operand] : operands_) {
      const Bytes found = staged_.download(slot, operand.bytes);
      if (XXH3_64bits(found.data(), found.size()) != hashes_[slot])
        fail("a second run gave other bits in {}", operand.name);
    }
  }

 private:
  void run() {
    staged_.upload(inputs_);
    staged_.run(1);
  }

  double check_operand(const Operand& operand, Bytes& found) {
    const int slot = operand.ref.slot;
    if (operand.access == Access::read || operand.elements.content == Content::bytes) {
      if (found == expected_[slot]) return 0;
      if (operand.access == Access::read) fail("{} is an input, but was changed", operand.name);
      fail("byte {} of {} is wrong", std::ranges::mismatch(found, expected_[slot]).in1 - found.begin(), operand.name);
    }
    const DType type = operand.elements.type;
    if (operand.elements.content == Content::fp8) {
      std::vector<float> values = fp8_values(operand.elements.matrix, found.data());
      std::vector<float> wanted = fp8_values(operand.elements.matrix, expected_[slot].data());
      return compare(operand.name, {values.data(), DType::f32}, {wanted.data(), DType::f32}, std::ssize(values),
                     tolerance_of(test_, type, 1));
    }
    const int64_t count = operand.bytes / size_of(type);
    const HostArray before(inputs_[slot].data(), type), expected(expected_[slot].data(), type);
    // An output that does not grow with the rows is a sum over them, to which each block adds the same.
    const int64_t summed_blocks = blocks_ / staged_.repeats(slot, operand.bytes);
    for (int64_t i = 0; summed_blocks > 1 && i < count; ++i) {
      expected.set(i, before[i] + static_cast<double>(summed_blocks) * (expected[i] - before[i]));
    }
    return compare(operand.name, {found.data(), type}, expected, count,
                   tolerance_of(test_, operand.elements.content == Content::range ? DType::e4m3 : type, summed_blocks));
  }

  const KernelCase& test_;
  Kernel kernel_;
  std::vector<Bytes> inputs_, expected_;
  StagedKernel staged_;
  std::map<int, Operand> operands_;
  std::map<int, uint64_t> hashes_;
  int64_t blocks_ = 1;
};

}  // namespace

CheckResult check_kernel(Device& device, const KernelCase& test) {
  CheckResult result;
  try {
    if (!StagedKernel::fits(device, test)) return {Verdict::skipped, 0, "too little device memory"};
    Trial trial(device, test);
    result.choice = trial.prepare();
    result.error = trial.first_run(result.path);
    if (device.target().deterministic) trial.second_run();
  } catch (const std::exception& error) {
    result.verdict = Verdict::failed;
    result.message = error.what();
  }
  return result;
}

}  // namespace tessera
