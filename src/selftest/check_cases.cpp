#include <cmath>

#include "cases/checks.hpp"

namespace tessera {
namespace {

template <class K>
void add_cases_of(check::Cases& cases) {
  check::Cases of_family;
  check::checks_of<K>().add_cases(of_family);
  std::erase_if(of_family, [](const KernelCase& test) { return !std::holds_alternative<K>(test.kernel); });
  if (of_family.empty()) fail("the self-test has no case for {}", K::name);
  cases.insert(cases.end(), of_family.begin(), of_family.end());
}

template <class... K>
check::Cases awkward_cases(const std::variant<K...>&) {
  check::Cases cases;
  (add_cases_of<K>(cases), ...);
  return cases;
}

}  // namespace

std::string KernelCase::name() const {
  std::string text = describe(enlarged.value_or(kernel));
  if (in_place) text += ", in place";
  if (!shifted.empty()) text += fmt::format(", {} unaligned", shifted);
  if (part != 0) text += fmt::format(", part {}", part);
  if (row_part != 0) text += fmt::format(", row part {}", row_part);
  if (gpu_workspace_bytes) text += fmt::format(", {} bytes of GPU workspace", *gpu_workspace_bytes);
  if (deviation != 1) text += fmt::format(", inputs x{}", deviation);
  if (!std::isfinite(totals.loss + totals.gradient_squares)) {
    text += fmt::format(", totals {} and {}", totals.loss, totals.gradient_squares);
  }
  return text;
}

std::vector<KernelCase> kernel_cases(CaseSizes sizes) {
  if (sizes == CaseSizes::awkward) return awkward_cases(Kernel{});
  return sizes == CaseSizes::full ? check::full_cases() : check::huge_cases();
}

}  // namespace tessera
