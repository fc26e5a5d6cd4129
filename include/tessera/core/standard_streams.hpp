#pragma once

#include <string_view>

// Standard output and error, which may be closed, broken, full or blocked.
namespace tessera {

enum class StandardStream { output, error };

// Call it first. The next file to be opened would otherwise get a closed one's number, and the log with it.
void occupy_closed_streams();

// From now on nothing waits long for a reader. What a blocked stream does not take is kept for it, up to 1 MiB.
void never_wait_for_readers();

// Never throws. Any thread may call it.
void write_to_stream(StandardStream stream, std::string_view text);

// Before the process ends. False if the standard output of a command that waits for its readers was lost.
bool flush_streams();

}  // namespace tessera
