// What the XLA handler and the C interface share: decoded kernels, options, and what becomes of a report.
#pragma once

#include "sim/exec/grid.h"

namespace sim {

// Like `load_program`, but remembers the latest kernels.
std::shared_ptr<const Program> cached_program(std::string_view ptx, std::string_view entry);

// All checks, and the step limit of MGPU_STEP_LIMIT unless one is given.
Options checked_options(u64 seed, u64 step_limit);

// Runs the grid. Ctrl-C stops it with Interrupted, and still reaches whoever handled it before.
void run_interruptibly(Grid& grid);

// How a launch from XLA is treated: as MGPU_CHECK says, unless launches are being recorded.
struct Policy {
  static Policy current();
  // Records the report or prints its new warnings. Returns the error that the launch ends with, or nothing.
  std::string conclude(const Report& report) const;

  Options options;
  bool strict = false;
  u64 recording = 0;  // Which one, counted from 1.
};

void begin_recording(const Options& options);
std::string end_recording();  // A JSON list of reports.

}  // namespace sim
