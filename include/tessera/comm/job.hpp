#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tessera/core/error.hpp"

namespace tessera {

// An error that every rank holds, so that one prints it and all leave in order.
class SharedError : public Error {
 public:
  using Error::Error;
};

// A group of MPI ranks, for host-side coordination. Every call but the getters is collective.
class Job {
 public:
  // Starts MPI on first use. Only the thread that did so may communicate.
  static const Job& world();
  static void finish();
  [[noreturn]] static void abort(ExitStatus status);

  int rank() const { return rank_; }
  int size() const { return size_; }
  // "rank 3 (node17)"
  std::string rank_and_host() const;

  // Ranks of one colour, ordered by key. A negative colour joins no group and gets a job of its own.
  Job split(int colour, int key) const;
  // The ranks that share this host.
  Job node() const;
  // For each rank, the lowest rank on its host.
  std::vector<int> nodes() const;

  void barrier() const;
  void sum(std::span<int64_t> values) const;
  void maximum(std::span<float> values) const;
  int64_t minimum(int64_t value) const;
  void broadcast(std::string& text, int root = 0) const;
  std::vector<std::string> gather_all(const std::string& text) const;
  // Empty on the other ranks.
  std::vector<std::string> gather_on_first(const std::string& text) const;
  // Rank 0 gets the sender's text, and the sender is left with none. Other ranks do nothing.
  void send_to_first(std::string& text, int sender) const;

  // Runs `work`, which must not communicate, on every rank. If it throws anywhere, every rank throws the lowest such
  // rank's error as a SharedError. Waiting ranks keep their heartbeat while all the working ones advance.
  void agree(const std::function<void()>& work) const;
  // The same, with rank 0 alone doing the work.
  void on_first_rank(const std::function<void()>& work) const;

  // The MPI_Comm, for the few files that include mpi.h: see mpi_handle.hpp.
  struct Handle;
  const Handle& handle() const { return *handle_; }

 private:
  explicit Job(std::shared_ptr<const Handle> handle);

  std::shared_ptr<const Handle> handle_;
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace tessera
