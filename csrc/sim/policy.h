// Which checks a launch runs with, and what becomes of its report.
#pragma once

#include "sim/exec/grid.h"

namespace sim {

// All checks, and the step limit of MGPU_STEP_LIMIT unless one is given.
Options checked_options(u64 seed, u64 step_limit);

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
