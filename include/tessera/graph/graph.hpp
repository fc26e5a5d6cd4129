#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tessera/graph/factor_rule.hpp"
#include "tessera/graph/op.hpp"
#include "tessera/graph/tensor.hpp"

namespace tessera {

// A named tensor in checkpoints and exports. It is a contiguous range of its parameter.
struct Piece {
  std::string name;
  Shape shape;
  // It starts as the constant plus normal noise.
  double constant = 0, deviation = 0;
  bool uniform = false;  // Then the noise is uniform, from -deviation to deviation.

  // What a state_dict holds for it.
  enum class Form : uint8_t {
    real,
    complex,  // Its last dimension is the real and the imaginary part.
    counter,  // One integer, without dimensions.
    nothing,
  };
  Form form{};
  bool is_buffer = false;      // Its values are part of the model's definition, and never start afresh.
  bool is_projection = false;  // LoRA can adapt its module.
  Shape matrix;                // Of experts: the shape of each of the matrices that it stacks.

  const Shape& matrix_shape() const { return matrix.empty() ? shape : matrix; }
};

// Its pieces end to end, then padding that is zero and stays so.
struct Parameter {
  TensorId tensor = no_tensor;
  TensorId gradient = no_tensor;  // None if it is frozen.
  ParameterGroup group{};
  std::vector<Piece> pieces;
};

// It stays on the device, in the sharding that its ops need. Those ops must keep the replicas equal.
struct StateTensor {
  TensorId tensor = no_tensor;
  // If set, the tensor is fp32 and is saved with the weights. Otherwise it starts each job as zeros.
  std::optional<Piece> stored;
};

// Fp8Range structs. The host sets them before each step, and reads them after it.
struct RangeTensor {
  TensorId tensor = no_tensor;
};

template <class Element>
std::vector<std::byte> constant_bytes(std::span<const Element> elements) {
  return {std::as_bytes(elements).begin(), std::as_bytes(elements).end()};
}

struct Constant {
  TensorId tensor = no_tensor;
  std::function<std::vector<std::byte>()> compute;  // Only when it is needed: the planner builds hundreds of graphs.
};

// Data with a row for each sample, which the data axis splits. A Batch holds it under its tensor's name.
struct Feed {
  // Gives the rows of a run of samples from the same rows of another feed.
  using Derivation = std::function<void(std::span<const int32_t> source, std::span<int32_t> derived)>;

  TensorId tensor = no_tensor;
  // Large rows go to the device a microbatch at a time. Otherwise a whole step's go together.
  bool streamed = false;
  bool model_input = false;  // An op's cost counts its gradient, as it would an activation's.
  // For a feed that the host derives, and that no data source has. See View::run_samples.
  TensorId source = no_tensor;
  Derivation derive;
  // What a check may make up for an i32 feed: numbers below `classes`, or each token's place in its document.
  int64_t classes = 1;
  bool holds_positions = false;
  // Of a streamed feed: context ranks get only their parts along this dimension.
  std::optional<size_t> context_dimension;
};

struct Result {
  enum class Kind : uint8_t {
    sum,            // Numbers, summed over the step's microbatches and ranks. Sums of one name are added up.
    rows,           // A row for each sample. Only a job that does not train gets them.
    measured_rows,  // The same, but any job's evaluations get them.
  };

  std::string name;
  Kind kind = Kind::sum;
  TensorId tensor = no_tensor;              // An op's output.
  TensorId host = no_tensor;                // Of rows: their copy on the host, which lowering adds.
  std::optional<size_t> context_dimension;  // Of rows on a grid: context ranks get only their parts along it.
};

// Every graph has these: each sample's place in the global batch, and the sum that training minimises.
inline constexpr const char* sample_index_feed = "sample_index";
inline constexpr const char* loss_result = "loss";
// `unscored` for padding. Otherwise 0, or with batch norm the sample's group within its microbatch.
inline constexpr const char* sample_group_feed = "sample_group";
// With experts, for each layer: its samples' balance losses, and the tokens that chose each expert.
inline constexpr const char* balance_result = "balance_loss";
inline constexpr const char* expert_loads_result = "expert_loads";
// With preferences: each pair's log p(chosen) - log p(rejected), under the weights as they are and as they began.
inline constexpr const char* log_ratio_result = "log_ratio";
inline constexpr const char* reference_feed = "reference";

struct Node {
  std::string name;  // Within its section.
  int section = 0;
  std::shared_ptr<const Op> op;
  FactorRule rule;
  std::vector<TensorId> inputs, outputs;
  char context_factor = FactorRule::whole;  // What the context ranks split, if it divides.
};

// How ranks share each sample: along its sequence, or along one axis of its grid.
struct SampleSplit {
  int64_t parts = 1;
  size_t grid_rank = 0, grid_dimension = 0;  // Of tensors on the grid, counting the samples and the channels.
};

// A model for one device and one microbatch, with its nodes in the order in which they run.
// Sections (the embedding, each block, the head) are what gets compiled into routines.
struct Graph {
  std::vector<std::string> sections;
  std::vector<Tensor> tensors;
  std::vector<Node> nodes;
  std::vector<Parameter> parameters;
  std::vector<StateTensor> states;
  std::vector<RangeTensor> ranges;
  std::vector<Constant> constants;
  std::vector<Feed> feeds;
  std::vector<Result> results;
  TensorId step = no_tensor;         // StepValues.
  TensorId coordinates = no_tensor;  // For each set of Axes, the rank's position along them.
  SampleSplit context;               // Set before any feed or node is added.

  Graph() = default;
  Graph(int64_t samples, const std::string& first_section);

  // What is added from now on belongs to it.
  void begin_section(const std::string& name);
  TensorId add_tensor(const std::string& name, const TensorType& type, Role role);
  // `row` is one sample's. Ops that ask for the same feed share it.
  TensorId add_feed(const std::string& name, const TensorType& row, Feed feed = {});
  void add_result(const std::string& name, Result::Kind kind, TensorId tensor);
  // It is trained unless it is given a group that is not.
  TensorId add_parameter(const std::string& name, const TensorType& type, std::vector<Piece> pieces,
                         std::optional<ParameterGroup> frozen = {});
  TensorId add_state(const std::string& name, const TensorType& type, std::optional<Piece> stored = {});
  TensorId add_ranges(const std::string& name, int64_t count);
  TensorId add_constant(const std::string& name, const TensorType& type,
                        std::function<std::vector<std::byte>()> compute);
  // Checks the shapes against the op's rule, and returns the first output. Outputs have the first input's leading
  // dimensions.
  TensorId add_node(const std::string& name, std::shared_ptr<const Op> op, std::vector<TensorId> inputs,
                    const std::vector<TensorType>& output_types);

  // These two fail on an unknown name.
  TensorId feed(const std::string& name) const;
  const Result& result(const std::string& name) const;
  // Null for any other tensor.
  const Feed* find_feed(TensorId tensor) const;

  // Nothing if there is only one part, or the tensor has no such dimension, or that does not divide.
  std::optional<size_t> context_dimension(TensorId tensor) const;

  int64_t samples() const { return type(feeds.front().tensor).shape.front(); }
  TensorType type(TensorId tensor) const { return tensors.at(tensor).type; }
  TensorType row_type(TensorId tensor) const;
  std::vector<TensorType> types(std::span<const TensorId> ids) const;
  // A tensor without a name of its own has its section's.
  std::string full_name(TensorId tensor) const;
  // Without padding.
  int64_t parameter_count() const;
  Cost cost() const;
};

}  // namespace tessera
