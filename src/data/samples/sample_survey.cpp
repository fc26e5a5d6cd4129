#include "sample_survey.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "tessera/core/arithmetic.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/progress.hpp"

namespace tessera {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ColumnFindings, has_letters, letters, stored, n, t, scalings, can_miss)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(GroupFindings, match, trajectories, frames)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SampleFindings, columns, groups, seams, bytes, chunked, compressed_trajectories,
                                   compressed_frames, contents)

namespace {

class Surveyor {
 public:
  Surveyor(const std::string& path, const SampleRequest& request)
      : path_(path), request_(request), file_(hdf5::open_read_only(path)), forms_(columns_of(request)) {
    if (!request.fed_back.empty() && only_weighs(forms_.front()) && !is_present(forms_.front()))
      forms_.erase(forms_.begin());
  }

  void survey(SampleFindings& found) {
    // The union, so that a group which lacks one of its datasets is refused and not left out.
    std::set<std::string> matches;
    for (const ColumnForm& form : forms_) {
      if (has_star(form))
        std::ranges::copy(matches_in(file_, path_, form.name, form.key), std::inserter(matches, matches.end()));
    }
    if (matches.empty()) matches.emplace("*");
    for (auto form = forms_.rbegin(); form != forms_.rend(); ++form) settle_letters(*form, *matches.begin());
    for (const std::string& match : matches) {
      add_group(match, found);
      heartbeat();
    }
  }

 private:
  bool has_star(const ColumnForm& form) const { return is_pattern(file_, form.name); }

  bool is_present(const ColumnForm& form) const {
    return has_star(form) ? !find_matches(file_, form.name, form.key).empty() : hdf5::exists(file_, form.name, path_);
  }
  bool only_weighs(const ColumnForm& form) const {
    return form.key == std::string_view("data.loss_weights") && !is_named(form.name);
  }

  size_t rank_of(const ColumnForm& form, const std::string& match) const { return shape_of(form, match).size(); }
  Shape shape_of(const ColumnForm& form, const std::string& match) const {
    const std::string name = name_in_group(form.name, match);
    require_dataset(file_, path_, name, form.key);
    return hdf5::Array(file_, path_, name, hdf5::Reading::undecoded).shape();
  }

  void settle_letters(ColumnForm& form, const std::string& match) const {
    if (has_star(form) && form.letters) {
      // The groups themselves may be what the n stands for.
      if (form.letters->starts_with('n') && form.letters->size() == rank_of(form, match) + 1) form.letters->erase(0, 1);
    } else if (only_weighs(form) && !form.letters) {
      form.letters = letters_of_weights(form, match);
    } else if (has_star(form) && !form.letters) {
      form.letters = default_letters(rank_of(form, match), request_.channel_axis);
    }
  }

  bool is_named(const std::string& name) const {
    const auto same = [&](const std::string& other) { return full_dataset_name(other) == full_dataset_name(name); };
    return std::ranges::any_of(request_.inputs, same) || std::ranges::any_of(request_.targets, same);
  }

  // In a rollout an input stands for it.
  const std::string& first_target() const {
    if (!request_.targets.empty()) return request_.targets.front();
    return is_named(request_.fed_back.front()) ? request_.fed_back.front() : request_.inputs.front();
  }

  // They have the first target's axes, or only its space axes, or one of those.
  std::optional<std::string> letters_of_weights(const ColumnForm& form, const std::string& match) const {
    const ColumnForm& target = forms_[column_named(forms_, first_target())];
    const size_t rank = rank_of(form, match), target_rank = rank_of(target, match);
    if (rank == target_rank) return target.letters;
    const std::string by_default = default_letters(std::max<size_t>(target_rank, 1) - 1, request_.channel_axis);
    const size_t grid = std::ranges::count(target.letters.value_or(by_default), 's');
    // One axis as long as the samples or the frames may be theirs.
    const Shape own = shape_of(form, match), theirs = shape_of(target, match);
    const auto could_be = [&](size_t axis) { return axis < theirs.size() && own == Shape{theirs[axis]}; };
    const std::string letters = target.letters.value_or("n");
    const bool ambiguous = could_be(letters.find('n')) || could_be(letters.find('t'));
    if (!ambiguous && (rank == grid || (rank == 1 && grid > 1))) return std::string(rank, 's');
    refuse("{}: data.loss_weights is {}, with {} axes beside the {} of {}; give its letters in data.axes", path_,
           form.name, rank, target_rank, target.name);
  }

  void add_group(const std::string& match, SampleFindings& found) const {
    GroupFindings& group = found.groups.emplace_back(GroupFindings{match});
    std::string counted, timed;  // The first datasets with an n axis and with a t axis.
    for (size_t number = 0; number < forms_.size(); ++number) {
      const ColumnForm& form = forms_[number];
      const std::string name = name_in_group(form.name, match);
      const SampleColumn column = open_column(file_, path_, form, match, request_.decode);
      const RowAxes& axes = column.axes();
      if (found.columns.size() == number)
        found.columns.push_back(
            {form.letters.has_value(), form.letters.value_or(""), column.row_shape(), axes.n, axes.t});
      ColumnFindings& own = found.columns[number];
      if (column.row_shape() != own.stored) {
        refuse("{}: a sample of {} has shape {}, but one of {} has {}; all groups must agree", path_, name,
               describe(column.row_shape()), name_in_group(form.name, found.groups.front().match),
               describe(own.stored));
      }
      if (axes.n >= 0 && !has_star(form) && match != "*")
        refuse("{}: {} is the same for all groups, so it cannot count samples; give it letters without n in data.axes",
               path_, name);
      if (axes.n >= 0 && counted.empty()) counted = name, group.trajectories = axes.trajectories();
      if (axes.n >= 0) require_same_length(path_, counted, group.trajectories, name, axes.trajectories());
      if (axes.t >= 0 && timed.empty()) timed = name, group.frames = axes.frames();
      if (axes.t >= 0 && axes.frames() != group.frames) {
        refuse(
            "{}: {} has {} frames but {} has {}. If one does not change in time, give its axis the letter c in "
            "data.axes",
            path_, timed, group.frames, name, axes.frames());
      }
      add_storage(column, own, found);
    }
    for (size_t number = 0; group.frames > 1 && number < forms_.size(); ++number) {
      const Shape& stored = found.columns[number].stored;
      if (forms_[number].letters || std::ranges::count(stored, group.frames) == 0) continue;
      refuse("{}: {} has an axis as long as the time of {}, so give its letters in data.axes", path_,
             forms_[number].name, timed);
    }
  }

  static void add_storage(const SampleColumn& column, ColumnFindings& own, SampleFindings& found) {
    const hdf5::Array& array = column.array();
    for (const hdf5::Scaling& scaling : array.survey())
      own.scalings.emplace(scaling.factor, scaling.offset, scaling.other_sign);
    own.can_miss = own.can_miss || array.can_miss();
    if (own.n == 0) found.seams.merge(array.seams());
    found.bytes = checked_add(found.bytes, checked_multiply(column.rows(), column.row_bytes()));
    const auto& [chunk, compressed] = array.storage();
    found.chunked = found.chunked || !chunk.empty();
    // A small dataset costs little to decompress, however it is cut.
    if (!compressed || column.rows() * column.row_bytes() < MiB) return;
    if (own.n >= 0)
      found.compressed_trajectories =
          std::max(found.compressed_trajectories, std::min(chunk[own.n], column.axes().trajectories()));
    if (own.t >= 0)
      found.compressed_frames = std::max(found.compressed_frames, std::min(chunk[own.t], column.axes().frames()));
  }

  const std::string& path_;
  const SampleRequest& request_;
  hdf5::Handle file_;
  std::vector<ColumnForm> forms_;
};

}  // namespace

std::vector<ColumnForm> columns_of(const SampleRequest& request) {
  std::vector<ColumnForm> forms;
  const auto add = [&](const std::string& name, const char* key) {
    if (column_named(forms, name) < forms.size()) return;
    const auto letters = request.axes.letters.find(full_dataset_name(name));
    forms.push_back({name, key, letters != request.axes.letters.end() ? std::optional(letters->second) : std::nullopt});
  };
  if (request.reads_weights()) add(request.axes.loss_weights, "data.loss_weights");
  for (const std::string& name : request.inputs) add(name, "data.inputs");
  for (const std::string& name : request.targets) add(name, "data.targets");
  return forms;
}

SampleColumn open_column(const hdf5::Handle& file, const std::string& path, const ColumnForm& form,
                         const std::string& match, bool decode) {
  const std::string name = name_in_group(form.name, match);
  require_dataset(file, path, name, form.key);
  return {file, path, name, decode ? hdf5::Reading::values : hdf5::Reading::undecoded, form.letters};
}

std::string survey_samples(const std::filesystem::path& file, const SampleRequest& request) {
  if (!hdf5::has_signature(file)) refuse("{}: is not an HDF5 file, which is what a network reads", file.string());
  SampleFindings found{.contents = FileStamp::contents_of(file)};
  const std::string path = file.string();
  Surveyor(path, request).survey(found);
  return nlohmann::json(found).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

SampleFindings parse_findings(const std::string& text) { return nlohmann::json::parse(text); }

}  // namespace tessera
