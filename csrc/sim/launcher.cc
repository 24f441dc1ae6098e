#include "sim/launcher.h"

#include <charconv>
#include <csignal>
#include <cstdio>
#include <list>
#include <set>

#include "sim/check/checker.h"

namespace sim {
namespace {

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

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
    previous_.sa_flags& SA_SIGINFO ? previous_.sa_sigaction(signal, details, context) : previous_.sa_handler(signal);
    interrupted = true;
  }

  static inline std::mutex mutex_;
  static inline int watchers_ = 0;
  static inline struct sigaction previous_;
};

struct Recorder {
  std::mutex mutex;
  u64 count = 0;
  std::optional<Options> options;
  std::string reports;
  std::set<std::pair<Kind, std::vector<SourceLine>>> warned;
} recorder;

std::string text_of(const Finding& finding) { return cat("[", name_of(finding.kind), "] ", finding.message); }

}  // namespace

Options checked_options(u64 seed, u64 step_limit) {
  Options options{.make_observer = make_checker, .seed = seed, .interrupt = &InterruptWatch::interrupted};
  if (std::string_view text = environment("MGPU_STEP_LIMIT"); !step_limit && !text.empty())
    if (std::from_chars(text.begin(), text.end(), step_limit).ptr != text.end() || !step_limit)
      throw InputError(cat("MGPU_STEP_LIMIT must be a positive integer, not `", text, "`"));
  if (step_limit) options.step_limit = step_limit;
  return options;
}

void run_interruptibly(Grid& grid) {
  InterruptWatch watch;
  grid.run();
}

Policy Policy::current() {
  std::lock_guard lock(recorder.mutex);
  if (recorder.options) return {*recorder.options, false, recorder.count};
  std::string_view mode = environment("MGPU_CHECK");
  if (mode != "" && mode != "warn" && mode != "strict" && mode != "off")
    throw InputError(cat("MGPU_CHECK must be warn, strict or off, not `", mode, "`"));
  Policy policy{checked_options(0, 0), mode == "strict"};
  if (mode == "off") policy.options.make_observer = nullptr;
  return policy;
}

std::string Policy::conclude(const Report& report) const {
  std::lock_guard lock(recorder.mutex);
  bool recorded = recorder.options && recording == recorder.count;
  if (recorded) recorder.reports += cat(recorder.reports.empty() ? "" : ",", report.json());
  std::string error = report.fault() ? text_of(*report.fault()) : "";
  for (const Finding& finding : report.findings) {
    if (finding.fatal || recorded) continue;
    if (strict || report.fault()) error += cat(error.empty() ? "" : "\n", text_of(finding));
    else if (recorder.warned.emplace(finding.kind, finding.locations).second)
      std::fprintf(stderr, "mgpu warning: %s\n", text_of(finding).c_str());
  }
  return error;
}

void begin_recording(const Options& options) {
  std::lock_guard lock(recorder.mutex);
  ++recorder.count;
  recorder.reports.clear();
  recorder.options = options;
}

std::string end_recording() {
  std::lock_guard lock(recorder.mutex);
  recorder.options.reset();
  return cat("[", std::exchange(recorder.reports, ""), "]");
}

std::shared_ptr<const Program> cached_program(std::string_view ptx, std::string_view entry) {
  constexpr size_t kCachedKernels = 16;
  struct Cached {
    std::string ptx, entry;
    std::shared_ptr<const Program> program;
  };
  static std::mutex mutex;
  static std::list<Cached> cache;
  std::lock_guard lock(mutex);
  auto found =
      std::ranges::find_if(cache, [&](const Cached& known) { return known.entry == entry && known.ptx == ptx; });
  if (found != cache.end()) cache.splice(cache.begin(), cache, found);
  else cache.push_front({std::string(ptx), std::string(entry), load_program(ptx, entry)});
  if (cache.size() > kCachedKernels) cache.pop_back();
  return cache.front().program;
}

}  // namespace sim
