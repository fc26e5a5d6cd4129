#pragma once

#include <span>
#include <vector>

#include "priced_model.hpp"
#include "schedule_facts.hpp"
#include "tessera/core/arithmetic.hpp"

namespace tessera::planner {

// Seconds for which state on the move takes each of a rank's resources.
struct Traffic {
  double collectives = 0, reductions = 0;  // The second is part of the first. Each kind has a stream of its own.
  double within_node = 0, between_nodes = 0, to_device = 0, to_host = 0, kernels = 0;

  void add(const Traffic& other, double times = 1);
};
inline constexpr std::array resources = {&Traffic::collectives,   &Traffic::reductions, &Traffic::within_node,
                                         &Traffic::between_nodes, &Traffic::to_device,  &Traffic::to_host,
                                         &Traffic::kernels};

// A rank's state under one mix of placements. All of it follows from `footprint`.
struct StateCost {
  // Bytes on the device.
  double persistent = 0;
  double gradients = 0, sums = 0;  // Whole ones that stay from their first use, and shards that are there at the end.
  double reserved = 0;             // What the policy counts as lasting.
  double copies = 0;               // That stay only while there is room.
  double host = 0;
  double whole = 0, staying = 0;     // Whole weights and gradients, and those that never leave the device.
  double offloaded = 0, moving = 0;  // Bytes of trained state on the host, and of all that may come and go.

  Traffic once, each_microbatch;  // The second is what never stays.
  Traffic copying, dearest_byte;  // To bring all of `copies` once more, and any one byte of them.
  double squares = 0, device_update = 0, host_update = 0, delivery = 0;  // Seconds.

  // The activations' peak, with the state that has to come for it.
  double passing(const ActivationPeak& peak) const {
    return peak.ever + (whole > 0 ? (1 - staying / whole) * (peak.with_state - peak.ever) : 0);
  }
  // A share of the way to the other.
  StateCost towards(const StateCost& other, double share) const;
};

// The parameters of some sections, by kind of chunk.
struct StateAmount {
  double elements = 0, chunks = 0;  // There are at least so many chunks.
  double largest = 0;               // The elements of one section.
};
using StateAmounts = std::vector<StateAmount>;

// A model's state on one mesh.
class StatePrices {
 public:
  // `optimizer` is null without training.
  StatePrices(const PricedModel& model, const Mesh& mesh, const MeshLinks& links, const Optimizer* optimizer,
              int64_t chunk_bytes);

  StateAmounts amounts(std::span<const Range> stages) const;
  StateCost cost(const StateAmounts& amounts, int stages, const PlacementMix& mix,
                 const PlacementOptions& options) const;

  // For the parameters that only this section reads.
  struct SectionSeconds {
    double gather = 0, reduce = 0, zero = 0;
  };
  const SectionSeconds& seconds(int section) const { return seconds_[model_.short_section(section)]; }
  // A parameter that several sections read.
  struct Tied {
    size_t kind = 0;
    StateAmount amount;
    std::vector<int> readers;
    SectionSeconds seconds;
  };
  const std::vector<Tied>& tied() const { return tied_; }
  double gradient_shard_bytes(size_t kind, const StateAmount& amount) const;
  // The whole weights and gradient of the median section that has any.
  double usual_section_bytes() const { return usual_bytes_; }

 private:
  // A time with a part for each chunk and a part for each element.
  struct Linear {
    Traffic chunk, element;
    Traffic of(const StateAmount& amount) const;
  };
  struct Kind {
    ChunkKind kind;
    ChunkBytes unit;  // Of unit_elements for each rank.
    Linear gather, reduce, zero, squares, device_update, host_update;
    double matrix_seconds = 0, matrix_elements = 0;  // The whole model's under a MatrixRule, on one device.
  };

  size_t kind_of(ChunkKind kind, const Mesh& mesh, const Optimizer* optimizer);
  SectionSeconds seconds_of(size_t kind, const StateAmount& amount) const;
  void add(StateCost& cost, const Kind& kind, const StateAmount& amount, int stages, ChunkPlacement placement,
           const PlacementOptions& options) const;

  const PricedModel& model_;
  const MeshLinks& links_;
  std::vector<Kind> kinds_;
  std::vector<StateAmounts> own_;  // By section of the short graph.
  std::vector<SectionSeconds> seconds_;
  std::vector<Tied> tied_;
  double usual_bytes_ = 0;
};

}  // namespace tessera::planner
