#include "block_exchange.hpp"

#include <algorithm>
#include <exception>

#include "tessera/comm/mpi_handle.hpp"
#include "tessera/core/progress.hpp"

namespace tessera {
namespace {

constexpr int block_tag = 7301;

enum class Direction : uint8_t { from_shards, to_shards };

// A checksum of positions. Runs that cover `block` exactly once give the block's own; a gap with an overlap rarely
// does.
int64_t position_sum(std::span<const Range> runs, Range block) {
  int64_t sum = 0;
  for (const Range& run : runs) sum += run.size() * (run.begin + run.end - 2 * block.begin);
  return sum;
}

// A block with one holder is handled there, without communication. The others are dealt out in rounds of one for
// each rank. A round cannot deadlock, because every handler posts its side before any holder blocks on its own.
class Exchange {
 public:
  Exchange(const StateShards& state, const std::vector<std::string>& slots, int64_t block_elements, Direction direction,
           const Job& job)
      : state_(state), direction_(direction), job_(job) {
    std::vector<int64_t> tallies;
    job.agree([&] {
      block_.resize(block_elements);
      piece_.resize(block_elements);
      tallies = tally_own_parts();
    });
    job.sum(tallies);
    job.agree([&] { sort_blocks(slots, tallies); });
  }

  void gather(const BlockHandler& store, const BlockPlacer& place) {
    const auto room_for = [&](const StateBlock& block) { return place ? place(block) : staged(block); };
    for_each_round([&](std::span<const StateBlock> round, const StateBlock* handled) {
      const std::span<float> whole = handled != nullptr ? room_for(*handled) : std::span<float>();
      if (handled != nullptr) post(*handled, whole, MPI_Irecv);
      for_each_own_piece(round, [&](const StateBlock& block, int handler, std::span<float> values) {
        attempt([&] { state_.read(block.tensor, block.slot, block.elements, values); });
        MPI_Send(values.data(), static_cast<int>(values.size()), MPI_FLOAT, handler, block_tag, communicator());
      });
      wait();
      if (handled != nullptr) attempt([&] { store(*handled, whole); });
    });
    finish([&](const StateBlock& block) {
      const std::span<float> whole = room_for(block);
      state_.read(block.tensor, block.slot, block.elements, whole);
      store(block, whole);
    });
  }

  int64_t handled_elements() const {
    int64_t count = 0;
    for (const StateBlock& block : private_) count += block.elements.size();
    for (size_t index = job_.rank(); index < shared_.size(); index += job_.size())
      count += shared_[index].elements.size();
    return count;
  }

  void scatter(StateShards& target, const BlockHandler& fetch) {
    for_each_round([&](std::span<const StateBlock> round, const StateBlock* handled) {
      if (handled != nullptr) {
        attempt([&] { fetch(*handled, staged(*handled)); });
        post(*handled, staged(*handled), MPI_Isend);
      }
      for_each_own_piece(round, [&](const StateBlock& block, int handler, std::span<float> values) {
        MPI_Recv(values.data(), static_cast<int>(values.size()), MPI_FLOAT, handler, block_tag, communicator(),
                 MPI_STATUS_IGNORE);
        attempt([&] { target.write(block.tensor, block.slot, block.elements, values); });
      });
      wait();
    });
    finish([&](const StateBlock& block) {
      fetch(block, staged(block));
      target.write(block.tensor, block.slot, block.elements, staged(block));
    });
  }

 private:
  // Counts for each block, summed over the ranks, so that no rank has to work out every other rank's shards.
  enum Tally : uint8_t { holders, elements, positions, tally_size };

  // A load fills every replica, and a save reads only one.
  std::vector<Range> part_of(size_t tensor, Range block, int rank) const {
    if (direction_ == Direction::from_shards && state_.repeats(tensor, rank)) return {};
    return state_.held(tensor, block, rank);
  }

  std::vector<int64_t> tally_own_parts() const {
    std::vector<int64_t> tallies;
    for (size_t tensor = 0; tensor < state_.tensors().size(); ++tensor) {
      const int64_t weight = state_.repeats(tensor, job_.rank()) ? 0 : 1;
      for (const Range block : blocks_of(state_.tensors()[tensor], std::ssize(block_))) {
        const std::vector<Range> runs = part_of(tensor, block, job_.rank());
        tallies.insert(tallies.end(),
                       {runs.empty() ? 0 : 1, weight * total_size(runs), weight * position_sum(runs, block)});
      }
    }
    return tallies;
  }

  void sort_blocks(const std::vector<std::string>& slots, std::span<const int64_t> tallies) {
    for (size_t tensor = 0; tensor < state_.tensors().size(); ++tensor) {
      const std::vector<Range> blocks = blocks_of(state_.tensors()[tensor], std::ssize(block_));
      for (const std::string& slot : slots) {
        for (size_t number = 0; number < blocks.size() && state_.has(tensor, slot); ++number) {
          sort_block({tensor, slot, number, blocks[number]}, tallies.subspan(number * tally_size));
        }
      }
      tallies = tallies.subspan(blocks.size() * tally_size);
    }
  }

  void sort_block(const StateBlock& block, std::span<const int64_t> tally) {
    const int64_t size = block.elements.size();
    if (tally[elements] != size || tally[positions] != size * size) {
      fail("the ranks' shards do not cover {} exactly once", state_.tensors()[block.tensor].name);
    }
    if (tally[holders] > 1) {
      shared_.push_back(block);
    } else if (!part_of(block.tensor, block.elements, job_.rank()).empty()) {
      private_.push_back(block);
    }
  }

  template <class Body>
  void for_each_round(const Body& body) {
    const size_t ranks = job_.size();
    const size_t rank = job_.rank();
    for (size_t start = 0; start < shared_.size(); start += ranks) {
      const auto round = std::span(shared_).subspan(start, std::min(ranks, shared_.size() - start));
      body(round, rank < round.size() ? &round[rank] : nullptr);
      heartbeat();
      if (job_.minimum(error_ ? 0 : 1) == 0) {
        private_.clear();
        return;
      }
    }
  }

  // Each rank starts with its own block, so that they do not all queue at rank 0.
  template <class Body>
  void for_each_own_piece(std::span<const StateBlock> round, const Body& body) {
    for (size_t turn = 0; turn < round.size(); ++turn) {
      const size_t handler = (job_.rank() + turn) % round.size();
      const StateBlock& block = round[handler];
      const int64_t count = total_size(part_of(block.tensor, block.elements, job_.rank()));
      if (count > 0) body(block, static_cast<int>(handler), std::span(piece_).first(count));
    }
  }

  // Starts one transfer with each holder of the block. MPI moves the runs from or to their places in it.
  template <class Transfer>
  void post(const StateBlock& block, std::span<float> whole, Transfer transfer) {
    for (int rank = 0; rank < job_.size(); ++rank) {
      std::vector<int> lengths;
      std::vector<int> starts;
      for (const Range& run : part_of(block.tensor, block.elements, rank)) {
        lengths.push_back(static_cast<int>(run.size()));
        starts.push_back(static_cast<int>(run.begin - block.elements.begin));
      }
      if (lengths.empty()) continue;
      MPI_Datatype runs = MPI_DATATYPE_NULL;
      MPI_Type_indexed(static_cast<int>(lengths.size()), lengths.data(), starts.data(), MPI_FLOAT, &runs);
      MPI_Type_commit(&runs);
      transfer(whole.data(), 1, runs, rank, block_tag, communicator(), &requests_.emplace_back());
      MPI_Type_free(&runs);
    }
  }

  void wait() {
    MPI_Waitall(static_cast<int>(requests_.size()), requests_.data(), MPI_STATUSES_IGNORE);
    requests_.clear();
  }

  // A rank that has failed goes on with the round's transfers, or the others would wait for ever.
  void attempt(const std::function<void()>& work) {
    try {
      if (!error_) work();
    } catch (...) {
      error_ = std::current_exception();
    }
  }

  void finish(const std::function<void(const StateBlock&)>& handle_private) {
    job_.agree([&] {
      if (error_) std::rethrow_exception(error_);
      for (const StateBlock& block : private_) handle_private(block);
    });
  }

  std::span<float> staged(const StateBlock& block) { return std::span(block_).first(block.elements.size()); }
  MPI_Comm communicator() const { return job_.handle().communicator; }

  const StateShards& state_;
  Direction direction_;
  const Job& job_;
  std::vector<StateBlock> shared_, private_;
  std::vector<float> block_, piece_;
  std::vector<MPI_Request> requests_;
  std::exception_ptr error_;
};

}  // namespace

void gather_blocks(const StateShards& state, int64_t block_elements, const Job& job, const BlockHandler& store,
                   const BlockPlacer& place) {
  Exchange(state, state.slots(), block_elements, Direction::from_shards, job).gather(store, place);
}

int64_t gathered_elements(const StateShards& state, int64_t block_elements, const Job& job) {
  return Exchange(state, state.slots(), block_elements, Direction::from_shards, job).handled_elements();
}

void scatter_blocks(StateShards& state, const std::vector<std::string>& slots, int64_t block_elements, const Job& job,
                    const BlockHandler& fetch) {
  Exchange(state, slots, block_elements, Direction::to_shards, job).scatter(state, fetch);
}

}  // namespace tessera
