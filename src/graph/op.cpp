#include "tessera/graph/op.hpp"

#include "tessera/program/print.hpp"

namespace tessera {

Ref Emitter::collective(CollectiveKind kind, DType type, int64_t count, Ref in, const Split& among) {
  if (among.parts == 1) return in;
  const Membership member{.size = static_cast<int>(among.parts)};
  Collective whole{.kind = kind, .type = type, .count = count, .in = in};
  whole.out = temporary(std::string(name_of(kind)), sides_of(whole, member).out_bytes);
  communicate(whole, sides_of(whole, member), among.axes);
  return whole.out;
}

}  // namespace tessera
