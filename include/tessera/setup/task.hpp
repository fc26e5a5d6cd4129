#pragma once

#include <optional>
#include <string_view>

#include "tessera/data/held_out.hpp"
#include "tessera/setup/run_data.hpp"

namespace tessera {

// What a model learns: the next token, a class or values. It supplies the data for the graph's feeds, and the metrics
// that the graph's sums do not give. Functions that take a Job are collective.
class Task {
 public:
  virtual ~Task() = default;

  // For messages: the name of its data's items, and the text for a data.train of the same length but other contents.
  virtual std::string_view items() const = 0;
  virtual std::string_view changed_data() const = 0;
  // Whether the log counts tokens, and not samples.
  virtual bool counts_tokens() const = 0;

  // Inherits from the checkpoint or model.init_from the settings that the weights need and the deck does not give.
  virtual void inherit_settings(RunSetup& /*setup*/) const {}
  // Fills in what an older checkpoint's header did not record about the training data.
  virtual void complete_header(RunSetup& /*setup*/, const Job& /*job*/) const {}
  // Puts in a header what its weights need in order to be used with other data.
  virtual void record(const RunData& data, CheckpointHeader& header) const = 0;

  // Opens the training data only if the setup is for training. `train` stands in for data.train, and `train_packing`
  // overrides data.packing for it.
  virtual RunData open_data(const RunSetup& setup, const HeldOut& train, const Job& job,
                            std::optional<Packing> train_packing) const = 0;
  // Inputs without targets, in place of the validation data. Refuses where there is nothing to predict.
  virtual RunData open_inputs(const RunSetup& setup, const std::filesystem::path& file, bool marks_missing,
                              const Job& job) const = 0;
  // Of data.train, from the files' headers.
  virtual int64_t count_samples(const RunSetup& setup, const HeldOut& train, const Job& job) const = 0;
};

const Task& task_of(const Architecture& architecture);

}  // namespace tessera
