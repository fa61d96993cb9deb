// Runs a loop on torch's threads, and ends it early with an error that Python can read: what a
// signal handler raised, or that scratch memory could not be had.
#pragma once

#include <ATen/Parallel.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <torch/csrc/Exceptions.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <optional>
#include <thread>
#include <utility>

#include "ops/device.h"

namespace torchreparam::ops {

// Python runs signal handlers on this thread alone, so no other has a reason to take the GIL.
inline bool is_main_thread() {
#ifdef __APPLE__
  return pthread_main_np();
#else
  return syscall(SYS_gettid) == getpid();
#endif
}

// Watches the loops of one call. Those of a GPU only queue their work, and never check in.
class Watch {
 public:
  // Returns loop(). `describe` returns what the loop runs over, and is called only for an error.
  template <class Loop, class Describe>
  auto run(const Loop& loop, const Describe& describe) {
    try {
      try {
        const Enter enter(this);
        return loop();
      } catch (const Stopped&) {
        std::rethrow_exception(cause_);
      }
    } catch (const std::bad_alloc&) {
      refuse(describe());
    } catch (const std::length_error&) {
      refuse(describe());
    }
  }

  // The watch over the loop that this thread is in, or null.
  static Watch* current() { return current_; }

  // If one thread throws, the others stop at their next check-in.
  void share(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
    std::atomic<int64_t> left{count};
    at::parallel_for(0, count, grain, [&](int64_t begin, int64_t end) {
      try {
        const Enter enter(this);
        body(begin, end);
        left -= end - begin;
        // At OpenMP's barrier the caller would be deaf to signals until the slowest thread ends.
        while (is_caller() && left > 0 && has_run_long()) {
          std::this_thread::sleep_for(std::chrono::microseconds(100));
          check_in();
        }
      } catch (...) {
        if (!stopped_.exchange(true)) cause_ = std::current_exception();
      }
    });
    if (stopped_) throw Stopped{};
  }

  void check_in() {
    if (stopped_) throw Stopped{};
    if (!is_caller()) return;
    const Clock::time_point now = Clock::now();
    if (!first_check_in_) {
      first_check_in_ = now;
      next_poll_ = now + kPollInterval;
    }
    if (now < next_poll_) return;
    if (is_main_thread()) run_signal_handlers();
    next_poll_ = Clock::now() + kPollInterval;
  }

 private:
  using Clock = std::chrono::steady_clock;

  // A shorter call never takes the GIL. A busy Python thread keeps it for 5 ms once it is asked.
  static constexpr std::chrono::milliseconds kPollInterval{100};

  // Unwinds a loop, once `cause_` says why.
  struct Stopped {};

  // It restores the watch before it, since a signal handler may call an op in the midst of a loop.
  struct Enter {
    explicit Enter(Watch* watch) : before(std::exchange(current_, watch)) {}
    ~Enter() { current_ = before; }
    Watch* const before;
  };

  bool is_caller() const { return std::this_thread::get_id() == caller_; }

  // Whether a short sleep would be as nothing beside the work so far.
  bool has_run_long() const {
    return first_check_in_ && Clock::now() - *first_check_in_ > std::chrono::milliseconds(10);
  }

  static void run_signal_handlers() {
    const pybind11::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() == 0) return;
    // The autograd engine carries only this type back to the thread that called backward.
    python_error raised;
    raised.persist();
    throw raised;
  }

  [[noreturn]] static void refuse(const std::string& subject) {
    C10_THROW_ERROR(Error, "can't allocate memory for the scratch space of an op over " + subject +
                               ": check the shapes of its arguments, or split the batch");
  }

  static inline thread_local Watch* current_ = nullptr;

  std::atomic<bool> stopped_{false};
  std::exception_ptr cause_;
  const std::thread::id caller_ = std::this_thread::get_id();
  // Only the caller's thread touches these two.
  std::optional<Clock::time_point> first_check_in_;
  Clock::time_point next_poll_;
};

}  // namespace torchreparam::ops

#ifndef TR_CUDA_LOOPS
namespace torchreparam {

void cpu::parallel_for(int64_t count, int64_t grain,
                       const std::function<void(int64_t, int64_t)>& body) {
  ops::Watch* const watch = count > grain ? ops::Watch::current() : nullptr;
  watch ? watch->share(count, grain, body) : at::parallel_for(0, count, grain, body);
}

void cpu::check_in() {
  if (ops::Watch* const watch = ops::Watch::current()) watch->check_in();
}

}  // namespace torchreparam
#endif
