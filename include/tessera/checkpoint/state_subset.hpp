#pragma once

#include <functional>
#include <utility>

#include "tessera/checkpoint/state_shards.hpp"
#include "tessera/core/error.hpp"

namespace tessera {

// Some of a state's tensors, as a state of their own. It can be written if that one can.
class StateSubset : public StateShards {
 public:
  using Choice = std::function<bool(size_t tensor)>;

  StateSubset(const StateShards& whole, const Choice& chosen) : whole_(whole) {
    for (size_t tensor = 0; tensor < whole.tensors().size(); ++tensor) {
      if (!chosen(tensor)) continue;
      numbers_.push_back(tensor);
      tensors_.push_back(whole.tensors()[tensor]);
    }
  }
  StateSubset(StateShards& whole, const Choice& chosen) : StateSubset(std::as_const(whole), chosen) {
    writable_ = &whole;
  }

  const std::vector<StoredTensor>& tensors() const override { return tensors_; }
  std::vector<std::string> slots() const override { return whole_.slots(); }
  bool has(size_t tensor, const std::string& slot) const override { return whole_.has(numbers_[tensor], slot); }
  std::vector<Range> held(size_t tensor, Range within, int rank) const override {
    return whole_.held(numbers_[tensor], within, rank);
  }
  bool repeats(size_t tensor, int rank) const override { return whole_.repeats(numbers_[tensor], rank); }
  void read(size_t tensor, const std::string& slot, Range within, std::span<float> values) const override {
    whole_.read(numbers_[tensor], slot, within, values);
  }
  void write(size_t tensor, const std::string& slot, Range within, std::span<const float> values) override {
    if (writable_ == nullptr) fail("a constant state was written to");
    writable_->write(numbers_[tensor], slot, within, values);
  }

 private:
  const StateShards& whole_;
  StateShards* writable_ = nullptr;
  std::vector<size_t> numbers_;
  std::vector<StoredTensor> tensors_;
};

}  // namespace tessera
