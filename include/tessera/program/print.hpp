#pragma once

#include <string>
#include <string_view>

#include "tessera/program/program.hpp"

namespace tessera {

std::string_view name_of(CollectiveKind kind);
std::string describe(const Work& work);
// One line. Safe on a damaged program, whose indices may be out of range.
std::string describe(const Program& program, const Instruction& instruction);
// The same, with its number.
std::string instruction_place(const Program& program, int index);
// One of a routine's kernels with its operands, as safe as the above.
std::string describe(const Routine& routine, const Kernel& kernel);
std::string describe(const Program& program);

}  // namespace tessera
