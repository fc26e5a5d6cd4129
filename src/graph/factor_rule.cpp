#include "tessera/graph/factor_rule.hpp"

#include <numeric>
#include <sstream>

#include "tessera/core/error.hpp"

namespace tessera {
namespace {

FactorRule::Dimension parse_dimension(const std::string& text) {
  FactorRule::Dimension dimension{.factor = text.at(0)};
  if (text.size() == 1) return dimension;
  dimension.segments.clear();
  std::istringstream sizes(text.substr(2));
  for (std::string size; std::getline(sizes, size, '+');) dimension.segments.push_back(std::stoll(size));
  return dimension;
}

FactorRule::Operand parse_operand(const std::string& text) {
  const size_t open = text.find('[');
  if (open == std::string::npos || text.back() != ']') fail("'{}' in a factor rule is not NAME[DIMENSIONS]", text);
  const size_t start = text.front() == FactorRule::partial ? 1 : 0;
  FactorRule::Operand operand{.name = text.substr(start, open - start), .linear = start == 1};
  std::istringstream list(text.substr(open + 1, text.size() - open - 2));
  for (std::string item; std::getline(list, item, ',');) operand.dimensions.push_back(parse_dimension(item));
  return operand;
}

bool follows(const FactorRule::Operand& operand, const Shape& shape, std::map<char, int64_t>& extents) {
  if (shape.size() != operand.dimensions.size()) return false;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const auto& [factor, segments] = operand.dimensions[axis];
    if (factor == FactorRule::whole) continue;
    const int64_t unit = std::accumulate(segments.begin(), segments.end(), int64_t{0});
    if (extents.emplace(factor, shape[axis] / unit).first->second * unit != shape[axis]) return false;
  }
  return true;
}

}  // namespace

FactorRule FactorRule::parse(const std::string& text) {
  FactorRule rule;
  std::vector<Operand>* side = &rule.inputs;
  std::istringstream words(text);
  for (std::string word; words >> word;) {
    if (word == "->") {
      side = &rule.outputs;
    } else {
      side->push_back(parse_operand(word));
    }
  }
  return rule;
}

std::map<char, int64_t> FactorRule::extents(std::span<const TensorType> input_types,
                                            std::span<const TensorType> output_types, const std::string& node) const {
  std::map<char, int64_t> found;
  std::string earlier;
  for (const auto& [operands, types] : {std::pair(&inputs, input_types), std::pair(&outputs, output_types)}) {
    if (operands->size() != types.size()) fail("{}: its rule names another number of operands", node);
    for (size_t index = 0; index < types.size(); ++index) {
      const std::string operand = fmt::format("{} {}", (*operands)[index].name, describe(types[index].shape));
      if (!follows((*operands)[index], types[index].shape, found)) {
        refuse("{}: {} does not fit{}", node, operand, earlier);
      }
      earlier += (earlier.empty() ? " " : " and ") + operand;
    }
  }
  return found;
}

}  // namespace tessera
