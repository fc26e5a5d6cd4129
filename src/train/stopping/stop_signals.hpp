#pragma once

#include <array>
#include <csignal>

namespace tessera {

struct StopSignal {
  int number;
  const char* name;
};

// Those that `catch_stop_signals` catches. Of several that arrive, the first here is named as the cause.
inline constexpr std::array<StopSignal, 4> stop_signals{
    {{SIGUSR1, "SIGUSR1"}, {SIGINT, "SIGINT"}, {SIGHUP, "SIGHUP"}, {SIGTERM, "SIGTERM"}}};

// Whether this process has been sent one of them.
bool has_arrived(int number);

}  // namespace tessera
