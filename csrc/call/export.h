// Marks a function of a native library's C interface. Every other symbol is hidden.
#pragma once

#define MGPU_EXPORT extern "C" __attribute__((visibility("default")))
