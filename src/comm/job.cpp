#include "tessera/comm/job.hpp"

#include <fcntl.h>
#include <omp.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstdlib>
#include <new>
#include <numeric>
#include <optional>
#include <thread>

#include "tessera/comm/mpi_handle.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/core/standard_streams.hpp"

namespace tessera {
namespace {

std::shared_ptr<const Job::Handle> wrap(MPI_Comm communicator) {
  return std::make_shared<const Job::Handle>(Job::Handle{communicator});
}

bool mpi_started() {
  int started = 0;
  MPI_Initialized(&started);
  return started != 0;
}

bool is_set(const char* variable) { return getenv(variable) != nullptr; }

// By Open MPI's mpirun, and by the Hydra of MPICH and its relatives.
bool is_under_mpirun() { return is_set("OMPI_COMM_WORLD_SIZE") || is_set("MPI_LOCALNRANKS"); }
bool has_launcher() { return is_under_mpirun() || is_set("PMIX_RANK") || is_set("PMI_RANK"); }

// Its steps inherit the shell's variables, but not its terminal. A step's own program leads its session.
bool is_typed_in_srun_shell() {
  if (!is_set("SLURM_PTY_PORT") || is_under_mpirun() || getsid(0) == getpid()) return false;
  const int terminal = open("/dev/tty", O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  if (terminal >= 0) close(terminal);
  return terminal >= 0;
}

// The step's place in a parallel launch is the shell's, and a process manager lets only one program take it.
void leave_slurm_step() {
  std::vector<std::string> names = {"SLURM_STEP_NUM_TASKS"};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (text.starts_with("PMI_") || text.starts_with("PMIX_")) names.emplace_back(text.substr(0, text.find('=')));
  }
  for (const std::string& name : names) unsetenv(name.c_str());
}

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// A grace period, so that an error that hits every rank is not blamed on the first to report it.
constexpr auto worker_grace_period = 1s;
// How long a failed rank waits for one that cannot be interrupted at a heartbeat, as in one long fsync.
constexpr auto failure_timeout = 5s;

// Unwinds work that another rank's failure has made useless. Not a std::exception, so the work does not catch it.
struct Abandoned {};

// Finds out which ranks have failed, by rounds of non-blocking all-reduce. A rank still at work joins a round at a
// heartbeat ("abstains"). A finished round thus shows that every rank is done or advancing, and counts as progress.
class FailureVote {
 public:
  // Each is the minimum over the ranks.
  struct Votes {
    int all_done, all_failed;
    int first_failed;  // The job's size if none has.
  };

  explicit FailureVote(const Job& job) : job_(job) {}

  void abstain() {
    if (!round_is_over() || Clock::now() - last_round_ < 100ms) return;
    last_round_ = Clock::now();
    if (!failure_seen_ && votes_.first_failed < job_.size()) failure_seen_ = last_round_;
    start_round({0, 0, job_.size()});
  }

  bool work_is_useless() const { return failure_seen_ && Clock::now() - *failure_seen_ >= worker_grace_period; }

  // Empty if the others are not done by the deadline. Nothing collective can follow then.
  std::optional<Votes> vote(bool failed, std::optional<Clock::time_point> deadline) {
    while (finish_round(deadline)) {
      if (votes_.all_done != 0) return votes_;
      heartbeat();
      start_round({1, failed ? 1 : 0, failed ? job_.rank() : job_.size()});
    }
    return std::nullopt;
  }

 private:
  void start_round(Votes own) {
    votes_ = own;
    MPI_Iallreduce(MPI_IN_PLACE, &votes_, sizeof(Votes) / sizeof(int), MPI_INT, MPI_MIN, job_.handle().communicator,
                   &round_);
  }

  bool round_is_over() {
    int over = 0;
    MPI_Test(&round_, &over, MPI_STATUS_IGNORE);
    return over != 0;
  }

  bool finish_round(std::optional<Clock::time_point> deadline) {
    if (!deadline) return MPI_Wait(&round_, MPI_STATUS_IGNORE) == MPI_SUCCESS;
    while (!round_is_over()) {
      if (Clock::now() >= *deadline) return false;
      std::this_thread::yield();
    }
    return true;
  }

  const Job& job_;
  MPI_Request round_ = MPI_REQUEST_NULL;
  Votes votes_{0, 0, job_.size()};
  Clock::time_point last_round_ = Clock::now();
  std::optional<Clock::time_point> failure_seen_;
};

// Returns this rank's own error, if it has one.
std::optional<Error> attempt(const std::function<void()>& work, FailureVote& failure_vote, bool alone) {
  try {
    const HeartbeatListener listener([&] {
      if (alone) return;
      failure_vote.abstain();
      // No exception may leave a parallel region, or a destructor that another one is running.
      if (failure_vote.work_is_useless() && omp_get_level() == 0 && std::uncaught_exceptions() == 0) throw Abandoned{};
    });
    work();
    return std::nullopt;
  } catch (const Abandoned&) {
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return Error(ExitStatus::failed, "out of host memory");
  } catch (const std::exception& error) {
    return Error(ExitStatus::failed, error.what());
  }
}

void agree_on(const Job& job, const std::function<void()>& work, bool names_rank) {
  FailureVote failure_vote(job);
  const std::optional<Error> error = attempt(work, failure_vote, job.size() == 1);
  auto status = static_cast<int>(error ? error->status() : ExitStatus::finished);
  std::string message = error ? error->what() : "";
  // After other errors the job may go on, as it does past a damaged checkpoint.
  const bool fatal = error && error->status() == ExitStatus::failed;
  const auto votes =
      failure_vote.vote(error.has_value(), fatal ? std::optional(Clock::now() + failure_timeout) : std::nullopt);
  if (!votes) {
    write_to_stream(StandardStream::error, fmt::format("error on {}: {}\n", Job::world().rank_and_host(), message));
    flush_streams();
    Job::abort(ExitStatus::failed);
  }
  if (votes->first_failed == job.size()) return;
  if (names_rank && votes->all_failed == 0) message = fmt::format("{}: {}", Job::world().rank_and_host(), message);
  MPI_Bcast(&status, 1, MPI_INT, votes->first_failed, job.handle().communicator);
  job.broadcast(message, votes->first_failed);
  throw SharedError(static_cast<ExitStatus>(status), message);
}

}  // namespace

Job::Job(std::shared_ptr<const Handle> handle) : handle_(std::move(handle)) {
  MPI_Comm_rank(handle_->communicator, &rank_);
  MPI_Comm_size(handle_->communicator, &size_);
}

const Job& Job::world() {
  static const Job job = [] {
    if (is_typed_in_srun_shell()) leave_slurm_step();
#ifdef OPEN_MPI
    // It takes any process in a step for a direct launch, and aborts if no process manager answers.
    if (!has_launcher()) unsetenv("SLURM_STEP_ID");
#endif
    // A lone rank spawns nothing, so Open MPI 4 need not start a daemon for it.
    setenv("OMPI_MCA_ess_singleton_isolated", "1", 0);
    // Nor need it take a fifth of a second to look for fabrics.
    if (!has_launcher()) setenv("OMPI_MCA_pml", "ob1", 0);
    // All lone ranks on a host would get the same folder, and one that ends would remove it under one that starts.
    if (!has_launcher()) setenv("OMPI_MCA_orte_create_session_dirs", "0", 0);
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
    if (provided < MPI_THREAD_FUNNELED) fail("this MPI library does not allow threads beside it");
    return Job(wrap(MPI_COMM_WORLD));
  }();
  return job;
}

void Job::finish() {
  if (mpi_started()) MPI_Finalize();
}

void Job::abort(ExitStatus status) {
  if (mpi_started() && world().size() > 1) MPI_Abort(MPI_COMM_WORLD, static_cast<int>(status));
  std::_Exit(static_cast<int>(status));
}

std::string Job::rank_and_host() const {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return fmt::format("rank {} ({})", rank_, host.data());
}

Job Job::split(int colour, int key) const {
  MPI_Comm part = MPI_COMM_NULL;
  MPI_Comm_split(handle_->communicator, colour < 0 ? MPI_UNDEFINED : colour, key, &part);
  return Job(wrap(colour < 0 ? MPI_COMM_SELF : part));
}

Job Job::node() const {
  MPI_Comm part = MPI_COMM_NULL;
  MPI_Comm_split_type(handle_->communicator, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &part);
  return Job(wrap(part));
}

std::vector<int> Job::nodes() const {
  const auto lowest = static_cast<int>(node().minimum(rank_));
  std::vector<int> of_rank(size_);
  MPI_Allgather(&lowest, 1, MPI_INT, of_rank.data(), 1, MPI_INT, handle_->communicator);
  return of_rank;
}

void Job::barrier() const { MPI_Barrier(handle_->communicator); }

void Job::sum(std::span<int64_t> values) const {
  MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_INT64_T, MPI_SUM,
                handle_->communicator);
}

void Job::maximum(std::span<float> values) const {
  MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_FLOAT, MPI_MAX,
                handle_->communicator);
}

int64_t Job::minimum(int64_t value) const {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT64_T, MPI_MIN, handle_->communicator);
  return value;
}

void Job::broadcast(std::string& text, int root) const {
  auto length = static_cast<int>(text.size());
  MPI_Bcast(&length, 1, MPI_INT, root, handle_->communicator);
  text.resize(length);
  MPI_Bcast(text.data(), length, MPI_CHAR, root, handle_->communicator);
}

std::vector<std::string> Job::gather_all(const std::string& text) const {
  const auto length = static_cast<int>(text.size());
  std::vector<int> lengths(size_);
  MPI_Allgather(&length, 1, MPI_INT, lengths.data(), 1, MPI_INT, handle_->communicator);
  std::vector<int> starts(size_);
  std::exclusive_scan(lengths.begin(), lengths.end(), starts.begin(), 0);
  std::string joined(starts.back() + lengths.back(), '\0');
  MPI_Allgatherv(text.data(), length, MPI_CHAR, joined.data(), lengths.data(), starts.data(), MPI_CHAR,
                 handle_->communicator);
  std::vector<std::string> texts(size_);
  for (int rank = 0; rank < size_; ++rank) texts[rank] = joined.substr(starts[rank], lengths[rank]);
  return texts;
}

void Job::send_to_first(std::string& text, int sender) const {
  constexpr int tag = 1;
  if (sender == 0) return;
  if (rank_ == sender) {
    MPI_Send(text.data(), static_cast<int>(text.size()), MPI_CHAR, 0, tag, handle_->communicator);
    text.clear();
  } else if (rank_ == 0) {
    MPI_Status status;
    MPI_Probe(sender, tag, handle_->communicator, &status);
    int length = 0;
    MPI_Get_count(&status, MPI_CHAR, &length);
    text.resize(length);
    MPI_Recv(text.data(), length, MPI_CHAR, sender, tag, handle_->communicator, &status);
  }
}

// One at a time, because the texts together may be more than an int can count.
std::vector<std::string> Job::gather_on_first(const std::string& text) const {
  std::vector<std::string> texts = {text};
  if (rank_ != 0) {
    send_to_first(texts.front(), rank_);
    return {};
  }
  for (int rank = 1; rank < size_; ++rank) send_to_first(texts.emplace_back(), rank);
  return texts;
}

void Job::agree(const std::function<void()>& work) const { agree_on(*this, work, true); }

void Job::on_first_rank(const std::function<void()>& work) const {
  const std::function<void()> nothing = [] {};
  agree_on(*this, rank_ == 0 ? work : nothing, false);
}

}  // namespace tessera
