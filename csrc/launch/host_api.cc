// Launches on a stream that the caller names.
#include <map>

#include "call/export.h"
#include "call/host.h"
#include "launch/kernel.h"

namespace mgpu::launch {
namespace {

// The context that the CUDA runtime uses. A default stream has none of its own, and a new thread may have none current.
Context PrimaryContext(int ordinal) {
  static std::mutex mutex;
  static std::map<int, Context> retained;
  const std::scoped_lock lock(mutex);
  Context& context = retained[ordinal];
  if (!context) {
    int device;
    Check(Cuda().DeviceGet(&device, ordinal), "find the GPU");
    Check(Cuda().DevicePrimaryCtxRetain(&context, device), "open the GPU");
  }
  return context;
}

}  // namespace

MGPU_EXPORT const char* mgpu_kernel_create(const call::HostCall* call, Kernel** kernel) {
  return call::ErrorOf([&] { *kernel = new Kernel(call->Decode()); });
}

MGPU_EXPORT const char* mgpu_kernel_launch(const Kernel* kernel, void** buffers, int device, Stream stream) {
  const std::span addresses(buffers, kernel->launch.buffers.size());
  return call::ErrorOf([&] { kernel->Enqueue(addresses, PrimaryContext(device), stream); });
}

MGPU_EXPORT void mgpu_kernel_destroy(Kernel* kernel) { delete kernel; }

}  // namespace mgpu::launch
