// The GPU that stands for each architecture: its flagship. tests/sim/test_devices.py holds these to mgpu's targets.
#pragma once

#include "sim/base.h"

namespace sim {

struct Device {
  int architecture;  // The first that it stands for.
  u32 multiprocessors, shared_bytes;
  u32 resident_threads = 2048, resident_blocks = 32;  // On one multiprocessor.
};

inline constexpr Device kDevices[] = {
    {120, 170, 99 << 10, 1536, 24}, {100, 148, 227 << 10}, {90, 132, 227 << 10},         {89, 142, 99 << 10, 1536, 24},
    {86, 84, 99 << 10, 1536, 16},   {80, 108, 163 << 10},  {75, 72, 64 << 10, 1024, 16}, {0, 108, 163 << 10}};

inline const Device& device_for(int architecture) {
  return *std::ranges::find_if(kDevices,
                               [&](const Device& device) { return std::max(architecture, 0) >= device.architecture; });
}

}  // namespace sim
