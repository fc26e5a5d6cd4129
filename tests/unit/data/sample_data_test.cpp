#include "tessera/data/sample_data.hpp"

#include <sys/resource.h>

#include <chrono>
#include <cmath>
#include <numeric>

#include "catch.hpp"
#include "counting_filter.hpp"
#include "temporary_folder.hpp"
#include "tessera/comm/job.hpp"
#include "tessera/data/batches.hpp"
#include "tessera/data/predictions.hpp"

namespace tessera::test {
namespace {

using hdf5::check;
using hdf5::Handle;
using Floats = std::vector<float>;
using Numbers = std::vector<int32_t>;

struct Dataset {
  const char* name;
  std::vector<hsize_t> shape;
  std::vector<double> values;  // Empty: 0, 1, 2 and so on.
  std::vector<hsize_t> chunk;  // With the counting filter.
};

std::string write_samples(const std::string& path, const std::vector<Dataset>& datasets) {
  const auto held = hdf5::lock();
  const Handle file(H5Fcreate(path.c_str(), H5F_ACC_TRUNC, H5P_DEFAULT, H5P_DEFAULT), path);
  for (Dataset entry : datasets) {
    const auto rank = static_cast<int>(entry.shape.size());
    const Handle space(H5Screate_simple(rank, entry.shape.data(), nullptr), path);
    const Handle creation(H5Pcreate(H5P_DATASET_CREATE), path);
    if (!entry.chunk.empty()) {
      check(H5Pset_chunk(creation.id(), rank, entry.chunk.data()), path);
      count_decoding(creation);
    }
    if (entry.values.empty()) {
      entry.values.resize(H5Sget_simple_extent_npoints(space.id()));
      std::iota(entry.values.begin(), entry.values.end(), 0);
    }
    const Handle dataset(
        H5Dcreate2(file.id(), entry.name, H5T_IEEE_F64BE, space.id(), H5P_DEFAULT, creation.id(), H5P_DEFAULT), path);
    check(H5Dwrite(dataset.id(), H5T_NATIVE_DOUBLE, H5S_ALL, H5S_ALL, H5P_DEFAULT, entry.values.data()), path);
  }
  return path;
}

SampleRequest request_for(const std::string& pattern, LossKind loss = LossKind::mse,
                          ChannelAxis axis = ChannelAxis::first, std::vector<std::string> inputs = {"x"}) {
  return {"data.train", {pattern}, std::move(inputs), {"/y"}, axis, loss};
}

SampleData open_samples(const SampleRequest& request, int64_t classes = 3) {
  return {request, read_sample_shapes(request), classes};
}

Batch first_batch(const SampleData& data, int64_t rows) { return BatchReader(data, {rows, 1, 0, 1, rows}, {}).read(0); }

// Reads an epoch of samples that count up from 0, and says how many values were not what the order calls for.
int wrong_values_in_epoch(const SampleData& data, int64_t rows, bool shuffle) {
  const SampleOrder order{.shuffle = shuffle, .seed = 5};
  BatchReader reader(data, {rows, 1, 0, 1, rows}, order);
  int wrong = 0;
  for (int64_t index = 0; index < data.samples() / rows; ++index) {
    const Batch batch = reader.read(index);
    const int64_t size = std::ssize(batch.feed<float>("inputs")) / rows;
    for (int64_t at = 0; at < rows * size; ++at) {
      const int64_t sample = sample_at(index * rows + at / size, data.samples(), order).value_or(-1);
      wrong += batch.feed<float>("inputs")[at] != static_cast<float>(sample * size + at % size) ? 1 : 0;
    }
  }
  return wrong;
}

}  // namespace

TEST_CASE("samples: datasets join as channels, and a scalar is broadcast", "[data]") {
  const TemporaryFolder folder;
  const std::string file = write_samples(
      folder.path("a.h5"), {{"x", {2, 2, 2}}, {"s", {2}, {-1, -2}}, {"t", {2, 1}, {7, 8}}, {"y", {2, 3, 2}}});
  const auto request = [&](ChannelAxis axis) { return request_for(file, LossKind::mse, axis, {"s", "x", "t"}); };
  CHECK(read_sample_shapes(request(ChannelAxis::first)) == SampleShapes{{4, 2}, {3, 2}});
  CHECK(read_sample_shapes(request(ChannelAxis::last)) == SampleShapes{{4, 2}, {2, 3}});
  CHECK(read_sample_shapes(request(ChannelAxis::none)) == SampleShapes{{3, 2, 2}, {1, 3, 2}});
  CHECK(first_batch(open_samples(request(ChannelAxis::first)), 1).feed<float>("inputs") ==
        Floats{-1, -1, 0, 1, 2, 3, 7, 7});
  CHECK(first_batch(open_samples(request(ChannelAxis::none)), 1).feed<float>("inputs") ==
        Floats{-1, -1, -1, -1, 0, 1, 2, 3, 7, 7, 7, 7});

  const Batch batch = first_batch(open_samples(request(ChannelAxis::last)), 3);
  CHECK(batch.feed<float>("inputs") ==
        Floats{-1, -1, 0, 2, 1, 3, 7, 7, -2, -2, 4, 6, 5, 7, 8, 8, 0, 0, 0, 0, 0, 0, 0, 0});
  CHECK(batch.feed<float>("target_values") == Floats{0, 2, 4, 1, 3, 5, 6, 8, 10, 7, 9, 11, 0, 0, 0, 0, 0, 0});
  CHECK(batch.feed<int32_t>("targets") == Numbers{0, 0, -1});
  CHECK(batch.feed<int32_t>("sample_index") == Numbers{0, 1, 0});
  CHECK(batch.scored == 12);

  SampleRequest no_targets = request_for(file);
  no_targets.targets.clear();
  const Batch inputs = first_batch(open_samples(no_targets), 3);
  CHECK((inputs.lacks_targets && inputs.scored == 0 && !inputs.feeds.contains("targets")));
}

TEST_CASE("samples: class numbers come one a sample or one a pixel, and are checked", "[data]") {
  const TemporaryFolder folder;
  const auto request = [&](const Dataset& targets) {
    return request_for(write_samples(folder.path("a.h5"), {{"x", {2, 5}}, targets}), LossKind::cross_entropy);
  };
  const auto read = [&](const Dataset& targets) { return first_batch(open_samples(request(targets)), 3); };
  CHECK(read_sample_shapes(request({"y", {2, 1}})).target.empty());
  CHECK(read_sample_shapes(request({"y", {2, 1, 4, 3}})).target == Shape{4, 3});
  CHECK(read({"y", {2}, {2, 0}}).feed<int32_t>("targets") == Numbers{2, 0, -1});
  const Batch pixels = read({"y", {2, 1, 2}, {2, 0, 1, 1}});
  CHECK((pixels.feed<int32_t>("targets") == Numbers{2, 0, 1, 1, -1, -1} && pixels.scored == 4));
  CHECK_ERROR(bad_input, read({"y", {2, 1, 2}, {2, 0, 1, 3}}), "a.h5: /y[1, 0, 1] is 3", "0 to 2");
  CHECK_ERROR(bad_input, read({"y", {2}, {-1, 0}}), "/y[0] is -1");
  CHECK_ERROR(bad_input, read({"y", {2}, {0, 0.5}}), "/y[1] is 0.5");
}

TEST_CASE("samples: every file is checked before any is read", "[data]") {
  const TemporaryFolder folder;
  const Dataset x{"x", {2, 3, 4}};
  const Dataset y{"y", {2}};
  const std::string good = write_samples(folder.path("a.h5"), {x, y, {"z", {2, 3, 5}}});
  const auto after_good = [&](const std::vector<Dataset>& datasets) {
    write_samples(folder.path("b.h5"), datasets);
    return open_samples(request_for(folder.path("*.h5")));
  };
  CHECK_ERROR(bad_input, after_good({x}), "data.train: ", "b.h5: has no dataset /y", "it has /x");
  CHECK_ERROR(bad_input, after_good({x, {"y", {3}}}), "b.h5: x has 2 samples but /y has 3");
  CHECK_ERROR(bad_input, after_good({{"x", {2, 4, 3}}, y}), "b.h5: a sample of x", "a.h5");
  CHECK_ERROR(bad_input, after_good({{"x", {0, 3, 4}}, y}), "b.h5: x is empty");
  CHECK_ERROR(bad_input, after_good({x, {"y", {}}}), "b.h5: /y is a single value");
  CHECK_ERROR(bad_input, open_samples(request_for(good, LossKind::mse, ChannelAxis::first, {"x", "z"})), "a.h5",
              "data.channel_axis");
  CHECK_ERROR(bad_input, SampleData(request_for(good), {{12}, {1}}, 0), "a.h5", "data.input_shape");
  CHECK_ERROR(bad_input, SampleData(request_for(good), {{3, 4}, {2}}, 0), "a.h5", "data.target_shape");
  CHECK_ERROR(bad_input, open_samples(request_for(folder.write("c", "text"))), "c: is not an HDF5 file");
  CHECK_ERROR(bad_input, open_samples(request_for(folder.write("c", ""))), "c: is empty");
  const SampleData opened = open_samples(request_for(good));
  write_samples(good, {{"x", {1, 3, 4}}, {"y", {1}}});
  CHECK_ERROR(bad_input, first_batch(opened, 1), "a.h5", "data must not change");
  std::filesystem::resize_file(good, std::filesystem::file_size(good) - 1);
  CHECK_ERROR(bad_input, open_samples(request_for(good)), "a.h5", "truncated");
}

TEST_CASE("samples: a rank reads only its part of each sample", "[data]") {
  const TemporaryFolder folder;
  std::vector<double> values(16);
  std::iota(values.begin(), values.end(), 0);
  values[2] = INFINITY;
  SampleRequest request =
      request_for(write_samples(folder.path("a.h5"), {{"x", {1, 2, 4, 2}, values}, {"y", {1, 2, 4, 1}}}), LossKind::mse,
                  ChannelAxis::last);
  request.memory_bytes = 1;
  const SampleData data = open_samples(request);
  const auto part = [&](size_t axis, int64_t index, bool of_targets = true) {
    return BatchReader(data,
                       {.batch_size = 1,
                        .microbatches = 1,
                        .microbatch_size = 1,
                        .part = SamplePart{axis, 2, index, of_targets}},
                       {})
        .read(0);
  };
  CHECK(part(0, 1).feed<float>("inputs") == Floats{8, 10, 12, 14, 9, 11, 13, 15});
  CHECK(part(1, 1).feed<float>("inputs") == Floats{4, 6, 12, 14, 5, 7, 13, 15});
  CHECK(part(1, 1).feed<float>("target_values") == Floats{2, 3, 6, 7});
  CHECK(part(1, 1).scored == 4);
  CHECK(part(1, 1, false).feed<float>("inputs") == part(1, 1).feed<float>("inputs"));
  CHECK(part(1, 1, false).feed<float>("target_values") == Floats{0, 1, 2, 3, 4, 5, 6, 7});
  CHECK_ERROR(bad_input, part(1, 0), "x[0, 0, 1, 0]");
}

TEST_CASE("samples: a file that is rewritten during a job is not read", "[data]") {
  const TemporaryFolder folder;
  const auto write = [&](double value) {
    return write_samples(folder.path("a.h5"), {{"x", {2}, {value, value}}, {"y", {2}}});
  };
  for (const int64_t memory : {MiB, int64_t{1}}) {
    SampleRequest request = request_for(write(1));
    std::filesystem::last_write_time(request.patterns[0],
                                     std::filesystem::file_time_type::clock::now() - std::chrono::hours(1));
    request.memory_bytes = memory;
    const SampleData data = open_samples(request);
    write(2);
    CHECK_ERROR(bad_input, first_batch(data, 1), "a.h5: was rewritten");
  }
}

TEST_CASE("samples: a virtual dataset's source may not be rewritten either", "[data]") {
  const auto held = hdf5::lock();
  const TemporaryFolder folder;
  const std::string source = write_samples(folder.path("source.h5"), {{"x", {2}}});
  const std::string path = write_samples(folder.path("a.h5"), {{"y", {2}}});
  {
    const Handle file(H5Fopen(path.c_str(), H5F_ACC_RDWR, H5P_DEFAULT), path);
    const Handle creation(H5Pcreate(H5P_DATASET_CREATE), path);
    const Handle space = hdf5::space_of({2}, path);
    check(H5Pset_virtual(creation.id(), space.id(), "source.h5", "x", space.id()), path);
    const Handle x(H5Dcreate2(file.id(), "x", H5T_IEEE_F32LE, space.id(), H5P_DEFAULT, creation.id(), H5P_DEFAULT),
                   path);
  }
  const SampleData data = open_samples(request_for(path));
  write_samples(source, {{"x", {2}, {5, 6}}, {"more", {900}}});
  CHECK_ERROR(bad_input, data.fingerprint(), "source.h5: was rewritten");
}

TEST_CASE("samples: a bad value is placed, and stops only its own batch", "[data]") {
  const TemporaryFolder folder;
  write_samples(folder.path("a.h5"), {{"x", {10, 2, 3}}, {"y", {10}}});
  for (const auto& [value, words] : {std::pair{std::nan(""), "NaN"}, {-HUGE_VAL, "-infinity"}, {1e39, "1e+39"}}) {
    std::vector<double> values(6000);
    values[20 * 6 + 3] = value;
    write_samples(folder.path("b.h5"), {{"x", {1000, 2, 3}, values}, {"y", {1000}}});
    for (const int64_t memory : {MiB, 16 * KiB}) {
      SampleRequest request = request_for(folder.path("*"), LossKind::mse, ChannelAxis::last);
      request.memory_bytes = memory;
      const SampleData data = open_samples(request);
      BatchReader reader(data, {2, 1, 0, 1, 2}, {});
      for (int64_t index = 0; index < 15; ++index) CHECK(reader.read(index).scored == 2);
      CHECK_ERROR(bad_input, reader.read(15), std::string("b.h5: x[20, 1, 0] is ") + words);
      CHECK(reader.read(16).feed<float>("target_values") == Floats{22, 23});
    }
  }
}

TEST_CASE("samples: a compressed chunk serves many samples, in or out of order", "[data]") {
  const TemporaryFolder folder;
  constexpr int samples = 2000;
  constexpr int slabs = 4;
  constexpr int per_slab = 2 * 3;  // The chunks divide no axis of a sample evenly.
  const std::string file =
      write_samples(folder.path("a.h5"), {{"x", {samples, 5, 7}, {}, {samples / slabs, 3, 3}}, {"y", {samples}}});
  const auto decoded = [&](int64_t memory, bool shuffle) {
    SampleRequest request = request_for(file);
    request.memory_bytes = memory;
    const SampleData data = open_samples(request);
    chunks_decoded = 0;
    CHECK(wrong_values_in_epoch(data, 10, shuffle) == 0);
    return chunks_decoded.load();
  };
  CHECK(decoded(MiB, true) == slabs * per_slab);
  // Half the data's size makes groups of 1, 4, 16, 50, 50, 50 and 29 batches. Each reads a chunk once at most.
  constexpr int groups = 7;
  CHECK(decoded(272000, true) <= groups * slabs * per_slab);
  CHECK(decoded(272000, false) <= (groups + slabs - 1) * per_slab);
}

TEST_CASE("samples: there may be far more files than descriptors", "[data]") {
  const TemporaryFolder folder;
  for (int file = 0; file < 300; ++file) {
    write_samples(folder.path(fmt::format("{:03}", file)), {{"x", {2}, {2.0 * file, 2.0 * file + 1}}, {"y", {2}}});
  }
  rlimit before{};
  REQUIRE(getrlimit(RLIMIT_NOFILE, &before) == 0);
  const rlimit low{128, before.rlim_max};
  REQUIRE(setrlimit(RLIMIT_NOFILE, &low) == 0);
  for (const int64_t memory : {MiB, 8 * KiB}) {
    SampleRequest request = request_for(folder.path("*"));
    request.memory_bytes = memory;
    int wrong = -1;
    CHECK_NOTHROW(wrong = wrong_values_in_epoch(open_samples(request), 200, true));
    CHECK(wrong == 0);
  }
  REQUIRE(setrlimit(RLIMIT_NOFILE, &before) == 0);
}

TEST_CASE("samples: a batch may hold a sample more than once", "[data]") {
  const TemporaryFolder folder;
  SampleRequest request = request_for(write_samples(folder.path("a.h5"), {{"x", {3}, {}, {2}}, {"y", {3}}}));
  request.memory_bytes = 1;
  const SampleData data = open_samples(request);
  CHECK(BatchReader(data, {7, 1, 0, 1, 7}, {.repeat = true}).read(1).feed<float>("inputs") ==
        Floats{1, 2, 0, 1, 2, 0, 1});
}

TEST_CASE("samples: normalisation keeps a small deviation on a large mean", "[data]") {
  const TemporaryFolder folder;
  constexpr int samples = 9000;
  constexpr double step = 0x1p-12;
  std::vector<double> inputs;
  for (int sample = 0; sample < samples; ++sample) {
    const double sign = sample % 2 == 0 ? -1 : 1;
    inputs.insert(inputs.end(), {1e12 + sign * step, 1e12 + 7 * sign * step, 0.1, 0.1, 3e45, -1e45});
  }
  SampleRequest request =
      request_for(write_samples(folder.path("a.h5"), {{"x", {samples, 3, 2}, inputs}, {"y", {samples}}}));
  SampleData data = open_samples(request);
  const Normalization found = data.measure(Normalize::both, Job::world());
  REQUIRE((found.inputs.size() == 3 && found.targets.size() == 1 && found.scalar_targets));
  CHECK(found.inputs[0].mean == 1e12);
  CHECK(std::abs(found.inputs[0].deviation / (5 * step) - 1) < 1e-13);
  CHECK(found.inputs[1] == ChannelScale{0.1, 0});
  CHECK(std::abs(found.targets[0].deviation - std::sqrt((samples * samples - 1) / 12.0)) < 1e-9);
  CHECK(data.measure(Normalize::targets, Job::world()) == Normalization{{}, found.targets, true});
  CHECK(data.measure(Normalize::inputs, Job::world()) == Normalization{found.inputs, {}, true});
  request.memory_bytes = 100 * KiB;
  CHECK(open_samples(request).measure(Normalize::both, Job::world()) == found);

  const std::string fingerprint = data.fingerprint();
  data.normalize_with(found);
  CHECK(first_batch(data, 1).feed<float>("inputs") == Floats{-0.2F, -1.4F, 0, 0, 1, -1});
  CHECK(data.fingerprint() == fingerprint);
  CHECK_ERROR(bad_input, data.normalize_with({found.targets}), "3 channels", "normalises 1");
  CHECK(parse_normalization(to_text(found), "") == found);
  const Normalization named{.sources = {{{"/wind \"u\" 10 m", 2}}, {{"y", 0}}, "last"}, .decoded = true};
  CHECK(parse_normalization(to_text(named), "") == named);
  CHECK(parse_normalization("", "") == Normalization{});
  CHECK_ERROR(bad_input, parse_normalization("input 1", "step.h5"), "step.h5", "damaged");
}

TEST_CASE("samples: the fingerprint follows the values, not the files", "[data]") {
  const TemporaryFolder folder;
  const auto fingerprint = [&](const std::vector<double>& inputs, const std::vector<double>& targets) {
    const std::string file = write_samples(folder.path("whole"), {{"x", {3, 2}, inputs}, {"y", {3}, targets}});
    return open_samples(request_for(file)).fingerprint();
  };
  // From a separate implementation, in Python. Checkpoints hold it, so it can never change.
  const std::string expected = "3-d0c02aa9a33e6aec";
  CHECK(fingerprint({}, {}) == expected);
  CHECK(fingerprint({2, 3, 0, 1, 4, 5}, {1, 0, 2}) != expected);
  CHECK(fingerprint({}, {0, 1, 3}) != expected);
  write_samples(folder.path("a.h5"), {{"p", {1}, {0}}, {"q", {1}, {1}}, {"y", {1}}});
  write_samples(folder.path("b.h5"), {{"p", {2}, {2, 4}, {1}}, {"q", {2}, {3, 5}}, {"y", {2}, {1, 2}}});
  CHECK(open_samples(request_for(folder.path("*.h5"), LossKind::mse, ChannelAxis::first, {"p", "q"})).fingerprint() ==
        expected);
}

TEST_CASE("samples: a shuffle in runs gives each sample once, and decompresses in proportion to the data", "[data]") {
  const TemporaryFolder folder;
  const auto decoded_for_each_chunk = [&](hsize_t samples) {
    const std::string path = folder.path(std::to_string(samples));
    SampleRequest request = request_for(write_samples(path, {{"x", {samples, 64}, {}, {50, 64}}, {"y", {samples}}}));
    request.memory_bytes = 256 * KiB;
    const SampleData data = open_samples(request);
    REQUIRE(data.shuffle_runs().length == 50);
    BatchReader reader(data, {10, 1, 0, 1, 10}, {.repeat = true, .shuffle = true, .runs = data.shuffle_runs()});
    chunks_decoded = 0;
    std::array<Floats, 2> epochs;
    for (hsize_t index = 0; index < 2 * samples / 10; ++index)
      std::ranges::copy(reader.read(static_cast<int64_t>(index)).feed<float>("target_values"),
                        std::back_inserter(epochs.at(index * 10 / samples)));
    CHECK(epochs[0] != epochs[1]);
    Floats all(samples);
    std::iota(all.begin(), all.end(), 0);
    for (Floats& epoch : epochs) {
      std::ranges::sort(epoch);
      CHECK(epoch == all);
    }
    return 25.0 * chunks_decoded / static_cast<double>(samples);
  };
  CHECK(decoded_for_each_chunk(3020) < 2.5);
  CHECK(decoded_for_each_chunk(12020) < 2.5);
}

TEST_CASE("samples: frames that are read in pieces equal those that are kept in memory", "[data]") {
  const TemporaryFolder folder;
  for (const std::string letters : {"ntsc", "sctn", "tnsc", "nsct"}) {
    for (const std::vector<hsize_t>& chunk : {std::vector<hsize_t>{}, {1, 2, 3, 2}, {3, 4, 2, 5}}) {
      CAPTURE(letters, chunk);
      const std::string path = write_samples(folder.path(letters + std::to_string(chunk.empty() ? 0 : chunk[0])),
                                             {{"y", {5, 7, 6, 8}, {}, chunk}});
      const auto batch = [&](int64_t memory, int64_t rows) {
        SampleRequest request = request_for(path, LossKind::mse, ChannelAxis::first, {"y"});
        request.axes = {{{"/y", letters}}, 2, 1};
        request.memory_bytes = memory;
        return BatchReader(open_samples(request), {rows, 1, 0, 1, rows}, {.repeat = true, .shuffle = true})
            .read(0)
            .feeds;
      };
      for (const int64_t rows : {1, 4, 60}) CHECK(batch(1, rows) == batch(MiB, rows));
    }
  }
}

TEST_CASE("samples: predictions have the targets' units and axes", "[data]") {
  const TemporaryFolder folder;
  const std::string path = folder.path("out.h5");
  const auto stored = [&](const Shape& shape, ChannelAxis axis, const Normalization& normalization,
                          SamplePart part = {}) {
    PredictionWriter writer(path, 2, shape, axis, normalization);
    Floats outputs(element_count(shape));
    for (const float first : {0.0F, 10.0F}) {
      std::iota(outputs.begin(), outputs.end(), first);
      for (part.index = 0; part.index < part.parts; ++part.index)
        writer.write(first == 0 ? 0 : 1, 0, part.cut(outputs, shape), part);
    }
    writer.finish();
    const auto held = hdf5::lock();
    const Handle dataset = hdf5::open_dataset(hdf5::open_read_only(path), "/predictions", path);
    std::vector<double> values(2 * outputs.size());
    check(H5Dread(dataset.id(), H5T_NATIVE_DOUBLE, H5S_ALL, H5S_ALL, H5P_DEFAULT, values.data()), path);
    return std::pair(hdf5::shape_of(dataset, path), values);
  };
  using Stored = std::pair<Shape, std::vector<double>>;
  const Normalization scales{.targets = {{1e9, 0.5}, {7, 0}}};
  CHECK(stored({2, 1}, ChannelAxis::first, scales) == Stored{{2, 2, 1}, {1e9, 7, 1e9 + 5, 7}});
  CHECK(stored({2, 3}, ChannelAxis::last, {}) == Stored{{2, 3, 2}, {0, 3, 1, 4, 2, 5, 10, 13, 11, 14, 12, 15}});
  CHECK(stored({2, 2}, ChannelAxis::last, scales).second[2] == 1e9 + 0.5);
  CHECK(stored({1, 3}, ChannelAxis::none, {}).first == Shape{2, 3});
  CHECK(stored({2, 3}, ChannelAxis::none, {}).first == Shape{2, 2, 3});
  CHECK(stored({1}, ChannelAxis::first, {}).first == Shape{2, 1});
  CHECK(stored({1}, ChannelAxis::first, {.scalar_targets = true}) == Stored{{2}, {0, 10}});
  for (const ChannelAxis axis : {ChannelAxis::first, ChannelAxis::last, ChannelAxis::none}) {
    for (const Shape& shape : {Shape{1, 4, 6}, Shape{3, 4, 6}}) {
      CHECK(stored(shape, axis, {}, {0, 2}) == stored(shape, axis, {}));
      CHECK(stored(shape, axis, {}, {1, 3}) == stored(shape, axis, {}));
    }
  }

  std::filesystem::remove(path);
  CHECK_ERROR(failed, PredictionWriter(path, 2, {1}, ChannelAxis::first, {}).finish(), "0 of 2");
  CHECK(std::filesystem::is_empty(folder.path("")));
  CHECK_ERROR(bad_input, PredictionWriter(folder.path("no/out.h5"), 2, {1}, ChannelAxis::first, {}), "no/out.h5");
}

}  // namespace tessera::test
