#pragma once

#include <filesystem>
#include <string_view>

// No output replaces a file, unless that is empty or an earlier output of the same kind.
namespace tessera {

struct OutputKind {
  const char* noun;                                       // For messages.
  bool (*recognises)(const std::filesystem::path& file);  // By its contents. It may throw an Error for "no".
};

extern const OutputKind plan_output, trace_output, profile_output, report_output, summary_output;

// The file that `path` stands for, once links are followed. It need not exist.
std::filesystem::path output_target(const std::filesystem::path& path);

// Whether an output of this kind would destroy something at `path`.
bool is_foreign(const std::filesystem::path& path, const OutputKind& kind);

// Call it before the work. Refuses a path that is foreign or cannot be written. `origin` is the option or key.
void require_output(const std::filesystem::path& path, const OutputKind& kind, std::string_view origin);

// Checks again, since the work took time, and then writes atomically.
void write_output(const std::filesystem::path& path, const OutputKind& kind, std::string_view origin,
                  std::string_view text);

}  // namespace tessera
