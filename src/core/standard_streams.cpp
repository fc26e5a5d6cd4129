#include "tessera/core/standard_streams.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

namespace tessera {
namespace {

using namespace std::chrono_literals;

// Open MPI's mpirun forwards the ranks' output, and ends the job after ten writes to its own broken pipe.
bool launcher_lost_its_reader(int descriptor) {
  if (std::getenv("OMPI_COMM_WORLD_SIZE") == nullptr) return false;
  const std::string path = fmt::format("/proc/{}/fd/{}", getppid(), descriptor);
  struct stat status {};
  if (stat(path.c_str(), &status) != 0 || !S_ISFIFO(status.st_mode)) return false;
  pollfd end{.fd = open(path.c_str(), O_WRONLY | O_NONBLOCK | O_CLOEXEC), .events = POLLOUT};
  if (end.fd < 0) return errno == ENXIO;
  const bool broken = poll(&end, 1, 0) > 0 && (end.revents & POLLERR) != 0;
  close(end.fd);
  return broken;
}

// Gives up at an error: a run is worth more than its log.
void write_whole(int descriptor, std::string_view text) {
  if (launcher_lost_its_reader(descriptor)) return;
  while (!text.empty()) {
    const ssize_t done = ::write(descriptor, text.data(), text.size());
    if (done > 0) {
      text.remove_prefix(done);
    } else if (done < 0 && errno == EAGAIN) {
      pollfd room{.fd = descriptor, .events = POLLOUT};
      poll(&room, 1, -1);
    } else if (done == 0 || errno != EINTR) {
      return;
    }
  }
}

// Writes on a thread of its own, which alone is held up when the reader pauses.
class BackgroundWriter {
 public:
  explicit BackgroundWriter(int descriptor) : descriptor_(descriptor) {
    // The thread inherits the mask. It keeps SIGPIPE and SIGTTOU from ending or stopping the process.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    std::thread([this] { deliver(); }).detach();
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  void send(std::string_view text) {
    std::unique_lock held(mutex_);
    const bool behind = !idle();
    waiting_bytes_ += waiting_.emplace_back(text).size();
    for (; waiting_bytes_ > most_bytes && waiting_.size() > 1; ++dropped_) take_oldest();
    changed_.notify_all();
    // While the reader keeps up, the two streams stay in order and a crash loses nothing.
    if (!behind) changed_.wait_for(held, 250ms, [&] { return idle(); });
  }

  // Gives up once the reader stalls for 2 s. A regular file cannot stall for ever, so it is always waited for.
  void drain() {
    struct stat status {};
    const bool is_file = fstat(descriptor_, &status) == 0 && S_ISREG(status.st_mode);
    std::unique_lock held(mutex_);
    while (!idle()) {
      const uint64_t before = delivered_;
      if (!changed_.wait_for(held, 2s, [&] { return delivered_ != before; }) && !is_file) return;
    }
  }

 private:
  static constexpr size_t most_bytes = 1 << 20;

  bool idle() const { return waiting_.empty() && !writing_; }

  std::string take_oldest() {
    std::string text = std::move(waiting_.front());
    waiting_.pop_front();
    waiting_bytes_ -= text.size();
    return text;
  }

  [[noreturn]] void deliver() {
    std::unique_lock held(mutex_);
    while (true) {
      changed_.wait(held, [&] { return !waiting_.empty(); });
      const std::string text =
          dropped_ > 0 ? fmt::format("({} line(s) are left out, since nothing read them)\n", std::exchange(dropped_, 0))
                       : take_oldest();
      writing_ = true;
      held.unlock();
      write_whole(descriptor_, text);
      held.lock();
      writing_ = false;
      ++delivered_;
      changed_.notify_all();
    }
  }

  int descriptor_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::string> waiting_;
  size_t waiting_bytes_ = 0;
  uint64_t dropped_ = 0, delivered_ = 0;
  bool writing_ = false;
};

// By stream. They are never destroyed, since their threads outlive `main`.
std::array<BackgroundWriter*, 2> writers{};

}  // namespace

void occupy_closed_streams() {
  for (const int descriptor : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    // `open` takes the lowest free number. Writes to it still fail, so a lost result is still noticed.
    if (fcntl(descriptor, F_GETFD) < 0 && open("/dev/null", O_RDONLY) < 0) open("/", O_RDONLY);
  }
}

void never_wait_for_readers() { writers = {new BackgroundWriter(STDOUT_FILENO), new BackgroundWriter(STDERR_FILENO)}; }

void write_to_stream(StandardStream stream, std::string_view text) {
  if (BackgroundWriter* writer = writers.at(static_cast<size_t>(stream))) return writer->send(text);
  std::FILE* file = stream == StandardStream::output ? stdout : stderr;
  std::fwrite(text.data(), 1, text.size(), file);
  std::fflush(file);  // A batch job's output is a file, which someone is following.
}

bool flush_streams() {
  if (writers.front() == nullptr) return std::fflush(stdout) == 0 && std::ferror(stdout) == 0;
  for (BackgroundWriter* writer : writers) writer->drain();
  // A library may have printed too.
  pollfd room{.fd = STDOUT_FILENO, .events = POLLOUT};
  if (poll(&room, 1, 0) > 0) std::fflush(stdout);
  return true;
}

}  // namespace tessera
