#pragma once

#include <string_view>

// Standard output and error, which may be closed, broken, full or blocked.
namespace tessera {

enum class StandardStream { output, error };

// Call it first. Otherwise the next file opened would reuse a closed stream's descriptor, and receive the log.
void occupy_closed_streams();

// From now on writes do not block for long. Up to 1 MiB is buffered for each blocked stream.
void never_wait_for_readers();

// Never throws. Any thread may call it.
void write_to_stream(StandardStream stream, std::string_view text);

// Before the process ends. False if the standard output of a command that waits for its readers was lost.
bool flush_streams();

}  // namespace tessera
