#pragma once

#include <span>
#include <string>
#include <vector>

#include "tessera/core/error.hpp"
#include "tessera/graph/graph.hpp"

// Each function adds one node and returns its result, with the meaning that torch.nn gives it. Dimension 0 is the
// sample. A language model's activations are [samples, sequence, features], and images [samples, channels, height,
// width]. The residual stream is fp32 in either precision; branches have the type that their norm gives them.
namespace tessera::ops {

// An op cannot take these inputs. The message lacks its subject, which the caller supplies: "takes samples of ...".
struct ShapeError : Error {
  explicit ShapeError(const std::string& message) : Error(ExitStatus::bad_input, message) {}
};

TensorId token_feed(Graph& graph, int64_t sequence, int64_t vocabulary);
// For packed rows: each token's place in its document.
TensorId position_feed(Graph& graph, int64_t sequence);
// Rows of `table` for a feed of ids, in fp32. The row of `padding_id` gets no gradient.
TensorId embedding(Graph& graph, const std::string& name, TensorId ids, TensorId table, int64_t padding_id = -1);
// Adds row s of an fp32 table at position s.
TensorId add_positions(Graph& graph, const std::string& name, TensorId x, TensorId table);

enum class WeightOrder : uint8_t { out_in, in_out };
// The relative sizes of the tensors that lie side by side in a result's features. Sharding splits each on its own.
using Segments = std::vector<int64_t>;
// The factors of a layer's three products. The 8-bit ones are rounded from bf16 [samples, sequence, features], whose
// sequence and features are multiples of 128 and are split only at those.
enum class FactorType : uint8_t { as_given, fp8_blocks, fp8_tensors };
TensorId linear(Graph& graph, const std::string& name, TensorId x, TensorId weight, WeightOrder order,
                const Segments& segments = {1}, FactorType factors = FactorType::as_given);

// LoRA: adds scale * dropout(x) A^T B^T to some of the features of `linear`.
struct Adapters {
  struct Up {
    TensorId weight = no_tensor;  // B, [features, rank].
    Range segments;               // Those of the result that it adds to.
  };
  // Adapters that see the same dropout mask share one GEMM: their A are stacked as [ups * rank, in].
  struct Group {
    TensorId down = no_tensor;
    std::vector<Up> ups;
    std::string dropout_name;  // As for `dropout`.
  };

  std::vector<Group> groups;
  double scale = 1, dropout = 0;
  uint64_t seed = 0;
};
// One op, so that it is sharded as the plain layer is, and shares its collectives.
TensorId adapted_linear(Graph& graph, const std::string& name, TensorId x, TensorId weight, WeightOrder order,
                        const Segments& segments, const Adapters& adapters, FactorType factors = FactorType::as_given);

TensorId bias(Graph& graph, const std::string& name, TensorId x, TensorId bias, const Segments& segments = {1});
// The result has the type of `x`.
TensorId add(Graph& graph, const std::string& name, TensorId x, TensorId branch);

TensorId layer_norm(Graph& graph, const std::string& name, TensorId x, TensorId gain, TensorId bias, double epsilon,
                    DType result);
// Of each run of features that is as long as the gain, such as a head. It multiplies by gain + gain_offset.
TensorId rms_norm(Graph& graph, const std::string& name, TensorId x, TensorId gain, double epsilon, DType result,
                  double gain_offset = 0);

using kernels::ActivationFunction;
TensorId activation(Graph& graph, const std::string& name, TensorId x, ActivationFunction function,
                    bool in_place = false);
// function(gate) * value, of the two side by side.
TensorId swiglu(Graph& graph, const std::string& name, TensorId x,
                ActivationFunction function = ActivationFunction::silu);
// The mask is a function of the seed, the node's full name, the step and the element's global position.
TensorId dropout(Graph& graph, const std::string& name, TensorId x, double rate, uint64_t seed);

// `qkv` holds queries, keys and values side by side.
struct Heads {
  int64_t group = 1;  // Query heads for each key and value head.
  int64_t width = 0;
};
// Pair j of a head turns by its position times inverse_frequencies[j], and is multiplied by the amplitude. Features
// past twice their number stay as they are.
TensorId rope_table(Graph& graph, const std::string& name, int64_t sequence,
                    std::span<const double> inverse_frequencies, double amplitude = 1);
// For LongRoPE: a document of more than `limit` tokens turns by the second frequencies. `positions` is absent for rows
// of one document. The result takes the place of a table and of the positions in `rope`.
struct RopeRows {
  TensorId table = no_tensor, rows = no_tensor;
};
RopeRows rope_by_length(Graph& graph, const std::string& name, int64_t sequence,
                        const std::array<std::vector<double>, 2>& inverse_frequencies, double amplitude, int64_t limit,
                        TensorId positions);
// An RMS norm of each query head and each key head. The gains are fp32 and as wide as a head.
TensorId qk_norm(Graph& graph, const std::string& name, TensorId qkv, TensorId query_gain, TensorId key_gain,
                 Heads heads, double epsilon, double gain_offset = 0);
TensorId rope(Graph& graph, const std::string& name, TensorId qkv, TensorId table, Heads heads,
              TensorId positions = no_tensor);

// As in kernels::AttentionForm.
struct AttentionOptions {
  bool causal = true;
  int64_t window = 0;
  double scale = 0;
  TensorId positions = no_tensor;
};
TensorId attention(Graph& graph, const std::string& name, TensorId qkv, Heads heads,
                   const AttentionOptions& options = {});

// Where each head has two halves of `width` features: those of the first, or of the second.
TensorId half_of_heads(Graph& graph, const std::string& name, TensorId x, int64_t width, bool second);

// function(a depthwise convolution of each token and those before it in its document). The weight is fp32
// [features, 1, taps].
TensorId causal_convolution(Graph& graph, const std::string& name, TensorId x, TensorId weight,
                            const Segments& segments, ActivationFunction function, TensorId positions = no_tensor);
struct DeltaHeads {
  int64_t group = 1;  // Value heads for each query and key head.
  int64_t key_width = 0, value_width = 0;
};
// As kernels::DeltaRule. The result and the two parameters are fp32.
TensorId delta_rule(Graph& graph, const std::string& name, TensorId qkv, TensorId gates, TensorId log_rate,
                    TensorId step_bias, DeltaHeads heads, TensorId positions = no_tensor);

// The row of each token's place, where context ranks split the tokens. add_positions is quicker without them.
TensorId position_lookup(Graph& graph, const std::string& name, TensorId tokens, TensorId rows);
// Each key and value head becomes `times` heads, each with its share of the query heads.
TensorId repeat_key_heads(Graph& graph, const std::string& name, TensorId qkv, Heads heads, int64_t times);

// 1 for each token, and 0 for padding.
TensorId real_token_feed(Graph& graph, int64_t sequence);
struct Routing {
  int64_t active = 0;
  bool normalizes = false;
  double balance_weight = 0;  // On this layer's mean balance loss.
};
// As kernels::Route, of the fp32 logits x * weight^T. In training it adds to the sums "balance_loss" and
// "expert_loads".
TensorId route(Graph& graph, const std::string& name, TensorId x, TensorId weight, const Routing& routing);
// The sum of gated MLPs, each times a token's weight for it. A token has at most `active` weights that are not 0.
// `up` is [experts, gates and then values, features], and `down` is [experts, features, hidden features].
// A rank with only some of the experts works through the tokens in rounds of about `round_bytes` of scratch.
TensorId experts(Graph& graph, const std::string& name, TensorId x, TensorId weights, TensorId up, TensorId down,
                 int64_t active, ActivationFunction function, int64_t round_bytes);

// The logits are x * weight^T. Rows of `weight` past `classes` are padding. A head works through the tokens in blocks
// with about `logit_bytes` of logits.
struct Vocabulary {
  int64_t classes = 0, logit_bytes = 0;
  // Puts the scored tokens first, for a back end whose GEMMs can then leave the others out.
  bool skips_unscored = false;
  float logit_cap = 0;  // Above 0: each logit z becomes cap * tanh(z / cap).
};
// The summed cross-entropy against the target feed. The sum "z_loss" is minimised too, if its weight is above 0.
TensorId output_head(Graph& graph, const std::string& name, TensorId x, TensorId weight, Vocabulary vocabulary,
                     double z_weight = 0);
// DPO's summed loss, for samples that hold a chosen reply in their first half and a rejected one in the second. It also
// gives the sums "margin" and "accuracy", and the rows "log_ratio", from which the feed "reference" is made.
TensorId preference_head(Graph& graph, const std::string& name, TensorId x, TensorId weight, Vocabulary vocabulary,
                         double beta);

TensorId channel_bias(Graph& graph, const std::string& name, TensorId x, TensorId bias);
TensorId leaky_relu(Graph& graph, const std::string& name, TensorId x, double negative_slope);
// A negative `dim` counts from the end.
TensorId softmax(Graph& graph, const std::string& name, TensorId x, int64_t dim);

// Summed losses. Like the output head, they form their input's gradient from StepValues::target_weight.
// Logits are [samples, classes, ...] against the target feed's [samples, ...]. The sum "accuracy" counts the hits.
TensorId cross_entropy(Graph& graph, const std::string& name, TensorId logits);
// Against the feed of target values, which has the same shape, for the samples whose target is not `unscored`.
using kernels::ErrorMeasure;
TensorId regression_loss(Graph& graph, const std::string& name, TensorId predictions, ErrorMeasure measure,
                         bool weighted = false);

}  // namespace tessera::ops
