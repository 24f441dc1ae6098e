// Finds the parts of a launch's outputs that no thread wrote.
#include "sim/exec/grid.h"
#include "sim/exec/names.h"

namespace sim {
namespace {

constexpr int kListedRuns = 3;

// The padding between the examples of a vmap belongs to none of them.
std::optional<std::string> missing_parts(Memory& memory) {
  const Region& region = *memory.region;
  std::string listed;
  u64 runs = 0, missing_bytes = 0;
  for (u64 copy = 0; copy < region.count; ++copy) {
    auto begin = memory.undefined.begin() + copy * region.stride, end = begin + region.bytes;
    for (auto first = std::find(begin, end, 1); first != end;) {
      auto last = std::find(first, end, 0);
      if (runs++ < kListedRuns)
        listed += cat(runs > 1 ? "; " : "", region.elements(first - begin, last - begin - 1),
                      region.before.empty() ? "" : cat(" of ", region.before, copy));
      missing_bytes += last - first;
      first = std::find(last, end, 1);
    }
  }
  if (!runs) return std::nullopt;
  if (missing_bytes == region.count * region.bytes) return cat("the kernel never writes ", region.name, ".");
  return cat("the kernel never writes ", missing_bytes, " of the ", region.count * region.bytes, " bytes of ",
             region.name, ": ", listed, runs > kListedRuns ? cat("; and ", runs - kListedRuns, " more.") : ".");
}

}  // namespace

void report_unwritten_outputs(Grid& grid) {
  std::string message;
  for (Memory& memory : grid.buffers)
    if (memory.region && memory.region->role == Region::whole_output && !memory.undefined.empty())
      if (std::optional<std::string> parts = missing_parts(memory))
        message += cat(message.empty() ? "" : "Also, ", *parts, " ");
  if (message.empty()) return;
  // No instruction is to blame, so the finding stands at the kernel's own line.
  const SourceLine& line = grid.names->kernel;
  grid.report.findings.push_back(
      {Kind::uninitialized,
       cat(line.file, ":", line.line, ": ", message,
           "On a GPU, that memory holds whatever was there before. Check the grid and the masks",
           grid.shape.is_from_mosaic ? "." : ", or say that it is meant with mgpu.allow_unwritten(ref)."),
       {line}});
}

}  // namespace sim
