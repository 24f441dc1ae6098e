#include "sim/program_cache.h"

#include <list>

namespace sim {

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
