// The few calls of the CUDA driver API that a launch needs, declared as its reference gives them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "launch/shared_library.h"

namespace mgpu::launch {

using Context = struct CUctx_st*;
using Function = struct CUfunc_st*;
using Module = struct CUmod_st*;
using Stream = struct CUstream_st*;
using Status = int;

struct alignas(64) EncodedTensorMap {
  uint64_t opaque[16];
};

struct LaunchAttribute {
  int id;
  alignas(8) int value;
  char rest_of_value[60];
};

struct LaunchConfig {
  std::array<unsigned, 3> grid, block;
  unsigned shared_bytes;
  Stream stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

inline constexpr int kLaunchCooperative = 2, kLaunchProgrammaticStreamSerialization = 6;
inline constexpr int kDeviceCapabilityMajor = 75, kDeviceCapabilityMinor = 76;
inline constexpr int kFunctionMaxDynamicSharedBytes = 8, kFunctionNonPortableClusterSize = 14;
inline constexpr int kCaptureModeRelaxed = 2;

struct Driver {
  SharedLibrary library{"libcuda.so.1", "mgpu needs an NVIDIA driver for CUDA 12 or newer."};

  Status (*GetErrorName)(Status, const char**) = library["cuGetErrorName"];
  Status (*GetErrorString)(Status, const char**) = library["cuGetErrorString"];
  Status (*CtxGetCurrent)(Context*) = library["cuCtxGetCurrent"];
  Status (*CtxPushCurrent)(Context) = library["cuCtxPushCurrent_v2"];
  Status (*CtxPopCurrent)(Context*) = library["cuCtxPopCurrent_v2"];
  Status (*CtxGetDevice)(int*) = library["cuCtxGetDevice"];
  Status (*DeviceGet)(int*, int ordinal) = library["cuDeviceGet"];
  Status (*DevicePrimaryCtxRetain)(Context*, int device) = library["cuDevicePrimaryCtxRetain"];
  Status (*DeviceGetAttribute)(int*, int attribute, int device) = library["cuDeviceGetAttribute"];
  Status (*StreamGetCtx)(Stream, Context*) = library["cuStreamGetCtx"];
  Status (*ThreadExchangeStreamCaptureMode)(int*) = library["cuThreadExchangeStreamCaptureMode"];
  Status (*ModuleLoadData)(Module*, const void* image) = library["cuModuleLoadData"];
  Status (*ModuleUnload)(Module) = library["cuModuleUnload"];
  Status (*ModuleGetFunction)(Function*, Module, const char* name) = library["cuModuleGetFunction"];
  Status (*FuncSetAttribute)(Function, int attribute, int value) = library["cuFuncSetAttribute"];
  Status (*MemsetD8Async)(void*, unsigned char, size_t, Stream) = library["cuMemsetD8Async"];
  Status (*LaunchKernelEx)(const LaunchConfig*, Function, void** parameters,
                           void** extra) = library["cuLaunchKernelEx"];
  Status (*TensorMapEncodeTiled)(EncodedTensorMap*, int type, uint32_t rank, void* address, const uint64_t* dims,
                                 const uint64_t* strides, const uint32_t* box, const uint32_t* element_strides,
                                 int interleave, int swizzle, int l2_promotion,
                                 int fill) = library["cuTensorMapEncodeTiled"];
  Status (*TensorMapEncodeIm2col)(EncodedTensorMap*, int type, uint32_t rank, void* address, const uint64_t* dims,
                                  const uint64_t* strides, const int* lower_corner, const int* upper_corner,
                                  uint32_t channels, uint32_t pixels, const uint32_t* element_strides, int interleave,
                                  int swizzle, int l2_promotion, int fill) = library["cuTensorMapEncodeIm2col"];
};

// Opens the driver on first use. Throws if there is none.
const Driver& Cuda();

// Throws unless the status is success. `action` completes "Could not ...".
void Check(Status status, std::string_view action);

// Makes a context current for a scope. It throws nothing: if it fails, so do the calls inside the scope.
class ScopedContext {
 public:
  explicit ScopedContext(Context context);
  ScopedContext(const ScopedContext&) = delete;
  ~ScopedContext();

 private:
  bool pushed_;
};

// Lets this thread load or unload a module even while some stream is being captured into a graph.
class ScopedRelaxedCapture {
 public:
  ScopedRelaxedCapture() { Cuda().ThreadExchangeStreamCaptureMode(&mode_); }
  ScopedRelaxedCapture(const ScopedRelaxedCapture&) = delete;
  ~ScopedRelaxedCapture() { Cuda().ThreadExchangeStreamCaptureMode(&mode_); }

 private:
  int mode_ = kCaptureModeRelaxed;
};

}  // namespace mgpu::launch
