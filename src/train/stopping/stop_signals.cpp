#include "stop_signals.hpp"

#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <thread>

#include "tessera/core/log.hpp"
#include "tessera/train/trainer.hpp"

namespace tessera {
namespace {

std::array<std::atomic<bool>, NSIG> caught_signals{};
bool hangup_is_ignored = false, keyboard_is_ignored = false;
pthread_t interrupt_listener;

bool is_ignored(int number) {
  struct sigaction action {};
  return sigaction(number, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

// A script's background job is started with SIGINT ignored, to spare it the script's Ctrl-C. `kill -INT` still counts.
bool is_meant_for_this_job(const siginfo_t& interrupt) {
  return !keyboard_is_ignored || interrupt.si_code != SI_KERNEL;
}

void on_stop_signal(int number, siginfo_t* information, void*) {
  if (number != SIGINT) {
    caught_signals[number] = true;
  } else if (is_meant_for_this_job(*information)) {
    pthread_kill(interrupt_listener, SIGINT);
  }
}

// On a thread of its own, so that a second Ctrl-C ends even a job that is stuck.
void listen_for_interrupts() {
  sigset_t interrupt;
  sigemptyset(&interrupt);
  sigaddset(&interrupt, SIGINT);
  const auto next = [&] {
    siginfo_t information{};
    while (sigwaitinfo(&interrupt, &information) != SIGINT || !is_meant_for_this_job(information)) continue;
    return std::chrono::steady_clock::now();
  };
  const auto first = next();
  caught_signals[SIGINT] = true;
  std::thread(note, "saving and stopping after this step; another Ctrl-C ends the job at once, unsaved").detach();
  // Wrappers such as `timeout` deliver one signal twice: to the process, and to its group.
  while (next() - first < std::chrono::milliseconds(100)) continue;
  std::signal(SIGINT, SIG_DFL);
  pthread_sigmask(SIG_UNBLOCK, &interrupt, nullptr);
  std::raise(SIGINT);
}

}  // namespace

// No handler may interrupt a kernel: oneDNN's GEMMs point the stack into the heap, which a signal's frame would
// overwrite. So the signals stay blocked in this thread and in all that it starts. The handler only serves threads that
// a library started while it was being loaded.
void catch_stop_signals() {
  hangup_is_ignored = is_ignored(SIGHUP);
  keyboard_is_ignored = is_ignored(SIGINT);
  struct sigaction action {};
  action.sa_sigaction = on_stop_signal;
  action.sa_flags = SA_RESTART | SA_SIGINFO;
  sigemptyset(&action.sa_mask);
  for (const StopSignal& signal : stop_signals) sigaddset(&action.sa_mask, signal.number);
  pthread_sigmask(SIG_BLOCK, &action.sa_mask, nullptr);
  std::thread listener(listen_for_interrupts);
  interrupt_listener = listener.native_handle();
  listener.detach();
  for (const StopSignal& signal : stop_signals) {
    if (signal.number != SIGHUP || !hangup_is_ignored) sigaction(signal.number, &action, nullptr);
  }
}

bool has_arrived(int number) {
  if (number == SIGHUP && hangup_is_ignored) return false;  // A blocked signal becomes pending even so.
  sigset_t pending;
  sigpending(&pending);
  return caught_signals.at(number) || (number != SIGINT && sigismember(&pending, number) == 1);
}

}  // namespace tessera
