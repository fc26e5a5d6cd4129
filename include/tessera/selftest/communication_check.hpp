#pragma once

#include <string>
#include <vector>

#include "tessera/selftest/kernel_check.hpp"

namespace tessera {

enum class MessagePattern : uint8_t {
  one_way,   // From each even position to the next.
  ring,      // To the next position.
  both_ways  // Two messages to each neighbour, which must arrive in order.
};

struct CommunicationCase {
  std::optional<CollectiveKind> kind;  // Empty for an exchange.
  MessagePattern pattern = MessagePattern::ring;
  DType type{};
  int64_t count = 0;
  bool in_place = false;

  std::string_view family() const;
  std::string name() const;
};

// There are no huge ones.
std::vector<CommunicationCase> communication_cases(CaseSizes sizes);

// Collective over `group`, which the communicator connects. The data comes from the host and goes back to it on other
// streams, ordered by events alone, and every byte must then be exactly right. The result is this rank's own.
CheckResult check_communication(Device& device, Communicator& communicator, const Job& group, Stream stream,
                                const CommunicationCase& test);

}  // namespace tessera
