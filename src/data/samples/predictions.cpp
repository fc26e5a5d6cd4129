#include "tessera/data/predictions.hpp"

#include <hdf5.h>

#include <algorithm>
#include <vector>

#include "tessera/core/error.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/storage/file_patterns.hpp"
#include "tessera/storage/files.hpp"
#include "tessera/storage/outputs.hpp"

namespace tessera {
namespace {

using hdf5::check;
using hdf5::Handle;

Shape stored_shape(Shape shape, ChannelAxis axis, bool scalar) {
  if (shape.empty()) return shape;
  if (shape.front() == 1 && (scalar || (axis == ChannelAxis::none && shape.size() > 1))) {
    shape.erase(shape.begin());
  } else if (axis == ChannelAxis::last) {
    std::ranges::rotate(shape, shape.begin() + 1);
  }
  return shape;
}

Shape with_leading_axes(int64_t samples, std::optional<int> frames, Shape shape) {
  if (frames) shape.insert(shape.begin(), *frames);
  shape.insert(shape.begin(), samples);
  return shape;
}

// A full disk is no fault of the input.
template <class Work>
void write_to(const std::filesystem::path& path, const Work& work) {
  const auto held = hdf5::lock();
  try {
    work(fmt::format("{}: cannot be written", path.string()));
  } catch (const Error& error) {
    fail("{}", error.what());
  }
}

bool holds_only_predictions(const std::filesystem::path& file) {
  if (!hdf5::has_signature(file)) return false;
  const auto held = hdf5::lock();
  const Handle opened = hdf5::open_read_only(file);
  H5G_info_t root{};
  check(H5Gget_info(opened.id(), &root), file.string());
  if (root.nlinks != 1 || !hdf5::exists(opened, "/predictions", file.string())) return false;
  return H5Iget_type(Handle(H5Oopen(opened.id(), "/predictions", H5P_DEFAULT), file.string()).id()) == H5I_DATASET;
}

}  // namespace

void require_replaceable(const std::filesystem::path& file, std::span<const std::string> inputs) {
  std::error_code ignored;
  require_output(file, {"/predictions", holds_only_predictions}, "--output");
  for (const std::string& pattern : inputs) {
    for (const std::string& name : matches_of(pattern)) {
      if (!equivalent(file, name, ignored)) continue;
      refuse("--output: {} is the input '{}', which the predictions would replace; name another file", file.string(),
             pattern);
    }
  }
}

PredictionWriter::PredictionWriter(const std::filesystem::path& file, int64_t samples, Shape output_shape,
                                   ChannelAxis channel_axis, Normalization normalization,
                                   std::vector<int64_t> channel_order, std::optional<int> frames)
    : path_(output_target(file)),
      samples_(samples),
      frames_(frames),
      output_shape_(std::move(output_shape)),
      stored_shape_(stored_shape(output_shape_, channel_axis, normalization.scalar_targets)),
      channels_last_(channel_axis == ChannelAxis::last),
      normalization_(std::move(normalization)),
      channel_order_(std::move(channel_order)) {
  if (output_shape_.empty()) output_shape_ = {1};
  const std::vector<ChannelScale>& scales = normalization_.targets;
  if (!scales.empty() && std::ssize(scales) != output_shape_.front()) {
    refuse("the network has {} output channels, but the checkpoint normalises {}", output_shape_.front(),
           scales.size());
  }
  if (!channel_order_.empty() && std::ssize(channel_order_) != output_shape_.front()) {
    refuse("the network has {} output channels, but its weights record {} for data.targets", output_shape_.front(),
           channel_order_.size());
  }
  std::error_code ignored;
  if (exists(path_, ignored) && !is_regular_file(path_, ignored)) {
    refuse("{}: is not a regular file; name the HDF5 file to write", path_.string());
  }
  const auto held = hdf5::lock();
  const std::string what = fmt::format("{}: cannot be written", path_.string());
  const Handle access = hdf5::access_without_locks(what);
  file_ = Handle(H5Fcreate(partial_path(path_).c_str(), H5F_ACC_TRUNC, H5P_DEFAULT, access.id()), what);
  // In their own units, values may need more digits or range than fp32 has.
  const hid_t type = scales.empty() ? H5T_IEEE_F32LE : H5T_IEEE_F64LE;
  const Handle space = hdf5::space_of(with_leading_axes(samples_, frames_, stored_shape_), what);
  dataset_ =
      Handle(H5Dcreate2(file_.id(), "/predictions", type, space.id(), H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT), what);
}

PredictionWriter::~PredictionWriter() {
  std::error_code ignored;
  remove(partial_path(path_), ignored);
}

void PredictionWriter::write(int64_t first_sample, int frame, std::span<const float> outputs, const SamplePart& part) {
  const int64_t size = part.elements(output_shape_);
  const int64_t count = std::ssize(outputs) / size;
  if (std::ssize(outputs) % size != 0 || first_sample + count > samples_) {
    fail("{} outputs do not fit {} more predictions of {} each", outputs.size(), samples_ - first_sample, size);
  }
  if (count == 0) return;
  const int64_t channels = output_shape_.front();
  const int64_t pixels = size / channels;
  std::vector<double> values(outputs.size());
  for (int64_t line = 0; line < count * channels; ++line) {
    const int64_t channel = line % channels;
    const int64_t own = channel_order_.empty() ? channel : channel_order_[channel];
    const ChannelScale scale = normalization_.targets.empty() ? ChannelScale{} : normalization_.targets[own];
    const int64_t first = channels_last_ ? line / channels * size + channel : line * pixels;
    const int64_t stride = channels_last_ ? channels : 1;
    for (int64_t pixel = 0; pixel < pixels; ++pixel) {
      values[first + pixel * stride] = outputs[(line - channel + own) * pixels + pixel] * scale.deviation + scale.mean;
    }
  }
  Shape start(stored_shape_.size()), sizes = stored_shape_;
  if (part.parts > 1) {
    const size_t axis = part.axis + (channels_last_ || sizes.size() < output_shape_.size() ? 0 : 1);
    start[axis] = part.index * (sizes[axis] /= part.parts);
  }
  const auto at = [&](int index) { return frames_ ? std::optional(index) : std::nullopt; };
  write_to(path_, [&](const std::string& what) {
    const auto [memory, stored] = hdf5::select_box(dataset_, with_leading_axes(first_sample, at(frame), start),
                                                   with_leading_axes(count, at(1), sizes), what);
    check(H5Dwrite(dataset_.id(), H5T_NATIVE_DOUBLE, memory.id(), stored.id(), H5P_DEFAULT, values.data()), what);
  });
  written_ += std::ssize(outputs);
  heartbeat();
}

void PredictionWriter::finish() {
  const int64_t size = element_count(output_shape_) * frames_.value_or(1);
  if (written_ != samples_ * size)
    fail("{}: only {} of {} predictions were made", path_.string(), written_ / size, samples_);
  write_to(path_, [&](const std::string& what) { check(H5Fflush(file_.id(), H5F_SCOPE_LOCAL), what); });
  dataset_ = Handle();
  file_ = Handle();
  File(partial_path(path_), File::Mode::update).sync();
  rename_durably(partial_path(path_), path_);
}

}  // namespace tessera
