#include "sim/interrupt.h"

#include <csignal>

namespace sim {
namespace {

// Python runs signal handlers only between bytecodes, so a simulation has to see the signal for itself.
class InterruptWatch {
 public:
  InterruptWatch() {
    std::lock_guard lock(mutex_);
    if (watchers_++) return;
    interrupted = false;
    struct sigaction current;
    sigaction(SIGINT, nullptr, &current);
    if (is_ours(current) ||
        (!(current.sa_flags & SA_SIGINFO) && (current.sa_handler == SIG_DFL || current.sa_handler == SIG_IGN)))
      return;
    previous_ = current;
    current.sa_flags |= SA_SIGINFO;
    current.sa_sigaction = handle;
    sigaction(SIGINT, &current, nullptr);
  }

  ~InterruptWatch() {
    std::lock_guard lock(mutex_);
    struct sigaction current;
    if (--watchers_ == 0 && sigaction(SIGINT, nullptr, &current) == 0 && is_ours(current))
      sigaction(SIGINT, &previous_, nullptr);
  }

  static inline std::atomic<bool> interrupted;

 private:
  static bool is_ours(const struct sigaction& action) {
    return action.sa_flags & SA_SIGINFO && action.sa_sigaction == handle;
  }
  static void handle(int signal, siginfo_t* details, void* context) {
    if (previous_.sa_flags & SA_SIGINFO) previous_.sa_sigaction(signal, details, context);
    else previous_.sa_handler(signal);
    interrupted = true;
  }

  static inline std::mutex mutex_;
  static inline int watchers_ = 0;
  static inline struct sigaction previous_;
};

}  // namespace

void run_interruptibly(Grid& grid) {
  InterruptWatch watch;
  grid.run(&InterruptWatch::interrupted);
}

}  // namespace sim
