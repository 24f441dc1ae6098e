// A cubin, loaded into each context that runs it, and its launch. Nothing here knows of XLA.
#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "call/launch.h"
#include "launch/driver.h"

namespace mgpu::launch {

class Code {
 public:
  // Equal cubins share one Code, which unloads its modules when its last user lets go.
  static std::shared_ptr<Code> Share(std::string_view cubin, std::string_view entry, const call::Launch& launch);

  Code(std::string_view cubin, std::string_view entry, const call::Launch& launch);
  Code(const Code&) = delete;
  ~Code();

  const std::string& entry() const { return entry_; }

  // Returns the kernel in a context, loading it there on first use.
  Function In(Context context);

 private:
  struct Loaded {
    Context context;
    Module module;
    Function function;
  };

  void CheckDevice() const;
  Loaded Load(Context context) const;

  const std::string cubin_, entry_;
  const uint32_t capability_, shared_bytes_, cluster_size_;
  std::mutex mutex_;
  std::vector<Loaded> loaded_;
};

Context ContextOf(Stream stream);

struct Kernel {
  explicit Kernel(call::Call call)
      : launch(std::move(call.launch)), code(Code::Share(call.code, call.entry, launch)) {}

  // Zeroes the workspaces and launches the kernel. Everything goes through the stream, so a graph can capture it.
  void Enqueue(std::span<void*> buffers, Context context, Stream stream) const;

  const call::Launch launch;
  const std::shared_ptr<Code> code;
};

}  // namespace mgpu::launch
