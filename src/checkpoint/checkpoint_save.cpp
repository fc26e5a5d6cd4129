#include <unistd.h>

#include <algorithm>
#include <bit>

#include "block_exchange.hpp"
#include "checkpoint_file.hpp"
#include "tessera/checkpoint/checkpoint_reader.hpp"
#include "tessera/comm/ask_first_rank.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;

// Lays the file out and writes all but the tensors. Their checksums are still 0.
CheckpointIndex start_file(const fs::path& path, const CheckpointHeader& header, const StateShards& state,
                           int64_t block_bytes, int64_t page_bytes) {
  CheckpointIndex index{.format_version = header.base.empty() ? 1 : 2,
                        .step = header.step,
                        .decay_end = header.decay_end,
                        .moments_start = header.moments_start,
                        .block_bytes = block_bytes};
  const auto texts = header_texts(header);
  for (const auto& [name, text] : texts) index.arrays.push_back({name, {std::ssize(text)}});
  for (const std::string& slot : state.slots()) {
    for (const StoredTensor& tensor : tensors_with(slot, state))
      index.arrays.push_back({group_of(slot) + tensor.name, tensor.shape});
  }
  lay_out_checkpoint(path, index, page_bytes);
  File file(path, File::Mode::update);
  for (StoredArray& array : std::span(index.arrays).first(texts.size())) {
    const auto bytes = std::as_bytes(std::span(texts.at(array.path)));
    file.write(array.offset, bytes);
    for (size_t number = 0; number < array.checksums.size(); ++number) {
      const Range block = index.block(array, number);
      array.checksums[number] = checksum(bytes.subspan(block.begin, block.size()));
    }
  }
  file.sync();
  return index;
}

// Without an early exit, so that it vectorises.
bool all_finite(std::span<const float> values) {
  constexpr uint32_t exponent = 0x7F800000;
  uint32_t found = 0;
#pragma omp simd reduction(| : found)
  for (size_t index = 0; index < values.size(); ++index) {
    found |= static_cast<uint32_t>((std::bit_cast<uint32_t>(values[index]) & exponent) == exponent);
  }
  return found == 0;
}

// Each checksum is 0 on every rank but its block's writer, so a sum collects them.
void collect_checksums(CheckpointIndex& index, const Job& job) {
  std::vector<int64_t> all;
  for (const StoredArray& array : index.arrays) all.insert(all.end(), array.checksums.begin(), array.checksums.end());
  job.sum(all);
  auto next = all.begin();
  for (StoredArray& array : index.arrays) {
    for (uint64_t& value : array.checksums) value = *next++;
  }
}

CheckpointIndex start_on_first_rank(const fs::path& file, const CheckpointHeader& header, const StateShards& state,
                                    const Job& job, int64_t block_bytes) {
  const int64_t page_bytes = -job.minimum(-sysconf(_SC_PAGESIZE));  // The largest of any node.
  CheckpointIndex index = unpack_checkpoint_index(
      ask_first_rank(job, [&] { return pack(start_file(file, header, state, block_bytes, page_bytes)); }));
  if (job.rank() != 0) {
    for (StoredArray& array : index.arrays) std::ranges::fill(array.checksums, 0);
  }
  return index;
}

}  // namespace

CheckpointWriter::CheckpointWriter(const fs::path& file, const CheckpointHeader& header, const StateShards& state,
                                   const Job& job, int64_t block_bytes)
    : job_(job), index_(start_on_first_rank(file, header, state, job, block_bytes)), position_of_(index_, state) {
  job.agree([&] {
    await(file);
    output_ = std::make_unique<File>(file, File::Mode::update);
  });
}

void CheckpointWriter::write(const StateBlock& block, std::span<const float> values) {
  StoredArray& array = index_.arrays[position_of_(block)];
  if (!all_finite(values)) throw Error(ExitStatus::diverged, array.path + " holds a value that is not finite");
  array.checksums[block.number] = checksum(std::as_bytes(values));
  const Range bytes = index_.block(array, block.number);
  output_->write(array.offset + bytes.begin, std::as_bytes(values));
  output_->start_sync(array.offset + bytes.begin, bytes.size());
}

void CheckpointWriter::complete() {
  collect_checksums(index_, job_);
  job_.on_first_rank([&] {
    for (const StoredArray& array : index_.arrays)
      output_->write(array.checksums_offset, std::as_bytes(std::span(array.checksums)));
    output_->sync();
  });
}

void write_checkpoint_file(const fs::path& file, const CheckpointHeader& header, const StateShards& state,
                           const Job& job, int64_t block_bytes) {
  CheckpointWriter writer(file, header, state, job, block_bytes);
  gather_blocks(state, block_bytes / 4, job, std::bind_front(&CheckpointWriter::write, &writer));
  job.agree([&] { writer.sync(); });
  writer.complete();
}

}  // namespace tessera
