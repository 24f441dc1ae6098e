// How long the GPU's work took, from CUPTI's activity records. mgpu/runtime/timing.py is its only caller, and
// holds a lock around each use. Every function returns an error's text, or null.
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "call/export.h"
#include "call/host.h"
#include "launch/shared_library.h"

namespace mgpu::launch {
namespace {

constexpr int kCopy = 1, kMemset = 2, kKernel = 10;  // CUpti_ActivityKind
constexpr uint8_t kDeviceToDevice = 8;
constexpr uint32_t kFlushForced = 1;
constexpr size_t kBufferBytes = 4 << 20;

// The fields that every version of these records, in CUDA 12 and 13, has in the same place.
constexpr size_t kCopyKindOffset = 4, kStartOffset = 16, kEndOffset = 24, kKernelNameOffset = 104;

using RequestBuffer = void(uint8_t** buffer, size_t* size, size_t* max_records);
using ReturnBuffer = void(void* context, uint32_t stream, uint8_t* buffer, size_t size, size_t used);

struct Cupti {
  SharedLibrary library;
  int (*GetResultString)(int, const char**) = library["cuptiGetResultString"];
  int (*RegisterCallbacks)(RequestBuffer*, ReturnBuffer*) = library["cuptiActivityRegisterCallbacks"];
  int (*Enable)(int kind) = library["cuptiActivityEnable"];
  int (*Disable)(int kind) = library["cuptiActivityDisable"];
  int (*FlushAll)(uint32_t flags) = library["cuptiActivityFlushAll"];
  int (*GetNextRecord)(uint8_t* buffer, size_t used, uint8_t** record) = library["cuptiActivityGetNextRecord"];
  int (*GetNumDroppedRecords)(void* context, uint32_t stream, size_t*) = library["cuptiActivityGetNumDroppedRecords"];
  int (*Finalize)() = library["cuptiFinalize"];
};

struct Span {
  std::string name;
  uint64_t start, end;
};

std::optional<Cupti> cupti;
std::mutex spans_mutex;  // CUPTI returns buffers on threads of its own.
std::vector<Span> spans;

void Check(int status) {
  if (status == 0) return;
  const char* name = "an unknown error";
  cupti->GetResultString(status, &name);
  throw std::runtime_error(std::string("CUPTI reports ") + name + ". It cannot run beside another profiler.");
}

template <typename T>
T Field(const uint8_t* record, size_t offset) {
  T value;
  std::memcpy(&value, record + offset, sizeof value);
  return value;
}

const char* NameOf(const uint8_t* record) {
  switch (Field<int>(record, 0)) {
    case kKernel:
      return Field<const char*>(record, kKernelNameOffset);
    case kMemset:
      return "memset";
    case kCopy:
      return Field<uint8_t>(record, kCopyKindOffset) == kDeviceToDevice ? "memcpy" : nullptr;
    default:
      return nullptr;
  }
}

void OnRequest(uint8_t** buffer, size_t* size, size_t* max_records) {
  *buffer = static_cast<uint8_t*>(std::malloc(kBufferBytes));
  *size = kBufferBytes;
  *max_records = 0;
}

void OnReturn(void*, uint32_t, uint8_t* buffer, size_t, size_t used) {
  const std::scoped_lock lock(spans_mutex);
  for (uint8_t* record = nullptr; cupti->GetNextRecord(buffer, used, &record) == 0;) {
    if (const char* name = NameOf(record)) {
      spans.push_back({name, Field<uint64_t>(record, kStartOffset), Field<uint64_t>(record, kEndOffset)});
    }
  }
  std::free(buffer);
}

}  // namespace

MGPU_EXPORT const char* mgpu_activity_start(const char* cupti_path) {
  return call::ErrorOf([&] {
    if (!cupti) cupti.emplace(Cupti{{cupti_path, "Install mgpu's extra `cuda12` or `cuda13`, which brings CUPTI."}});
    Check(cupti->RegisterCallbacks(OnRequest, OnReturn));
    for (int kind : {kKernel, kMemset, kCopy}) Check(cupti->Enable(kind));
  });
}

// Hands over, and forgets, the work that has finished since the last call. Times are in nanoseconds.
MGPU_EXPORT const char* mgpu_activity_collect(void (*receive)(const char* name, uint64_t start, uint64_t end)) {
  return call::ErrorOf([&] {
    Check(cupti->FlushAll(kFlushForced));
    std::unique_lock lock(spans_mutex);
    const std::vector<Span> finished = std::exchange(spans, {});
    lock.unlock();
    size_t dropped = 0;
    Check(cupti->GetNumDroppedRecords(nullptr, 0, &dropped));
    if (dropped) throw std::runtime_error("CUPTI dropped records. Measure a function that launches fewer kernels.");
    for (const Span& span : finished) receive(span.name.c_str(), span.start, span.end);
  });
}

MGPU_EXPORT const char* mgpu_activity_stop(bool detach) {
  return call::ErrorOf([&] {
    for (int kind : {kKernel, kMemset, kCopy}) Check(cupti->Disable(kind));
    Check(cupti->FlushAll(kFlushForced));
    if (detach) Check(cupti->Finalize());
  });
}

}  // namespace mgpu::launch
