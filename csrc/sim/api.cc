// The C interface that mgpu/sim/native.py calls.
#include "call/export.h"
#include "sim/interrupt.h"
#include "sim/policy.h"
#include "sim/program_cache.h"
#include "sim/units/tensor_map.h"

namespace sim {

struct HostBuffer {
  const char* name;
  void* data;
  u64 bytes, writable;
};

struct HostTensorMap {
  u64 type, rank, swizzle_bytes, nan_fill;
  u64 dims[TensorMap::kMaxRank], byte_strides[TensorMap::kMaxRank], box[TensorMap::kMaxRank],
      element_strides[TensorMap::kMaxRank];
};

// A value of `size` bytes if `value` is set. Otherwise a position in a buffer: a pointer, or the base of `map`.
struct HostArgument {
  const void* value;
  u64 size, buffer, offset;
  const HostTensorMap* map;
};

struct HostLaunch {
  const char *ptx, *entry;
  u64 ptx_bytes;
  Shape shape;
  u64 buffer_count, argument_count;
  const HostBuffer* buffers;
  const HostArgument* arguments;
};

struct HostOptions {
  u64 seed, step_limit;
};

namespace {

TensorMap encode(const HostTensorMap& from, u64 address) {
  u64 rank = std::clamp<u64>(from.rank, 1, TensorMap::kMaxRank);
  mgpu::call::TensorMap description{};
  description.type = TensorType(from.type);
  description.dims.assign(from.dims, from.dims + rank);
  description.byte_strides.assign(from.byte_strides + 1, from.byte_strides + rank);
  description.box.assign(from.box, from.box + rank);
  description.element_strides.assign(from.element_strides, from.element_strides + rank);
  description.swizzle_bytes = from.swizzle_bytes;
  return TensorMap::encode(description, address, from.nan_fill);
}

std::string run(const HostLaunch& launch, const Options& options) {
  std::shared_ptr<const Program> program = cached_program({launch.ptx, launch.ptx_bytes}, launch.entry);
  const std::vector<Parameter>& parameters = program->kernel().parameters;
  if (parameters.size() != launch.argument_count)
    throw InputError(cat("`", launch.entry, "` takes ", parameters.size(), " arguments, but ", launch.argument_count,
                         " were given"));
  Grid grid(*program, launch.shape, options);
  std::vector<u64> addresses;
  for (const HostBuffer& buffer : std::span(launch.buffers, launch.buffer_count))
    addresses.push_back(grid.add_buffer(buffer.name, buffer.data, buffer.bytes, buffer.writable, true));
  std::deque<TensorMap> maps;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const HostArgument& argument = launch.arguments[i];
    if (argument.value) {
      grid.set_parameter(i, argument.value, argument.size);
      continue;
    }
    u64 address = addresses.at(argument.buffer) + argument.offset;
    if (argument.map) maps.push_back(encode(*argument.map, address));
    if (argument.map && parameters[i].bytes != sizeof address) {
      grid.set_parameter(i, &maps.back(), sizeof(TensorMap));
      continue;
    }
    if (argument.map)
      address = grid.add_buffer(cat("the tensor map in argument ", i), &maps.back(), sizeof(TensorMap), true, true);
    grid.set_parameter(i, &address, sizeof address);
  }
  run_interruptibly(grid);
  return grid.report.json();
}

char* to_host(const std::string& text) { return strdup(text.c_str()); }

char* json_or_error(const std::function<std::string()>& produce) {
  try {
    return to_host(produce());
  } catch (const std::exception& error) {
    return to_host(cat("{\"error\":", json_string(error.what()), "}"));
  }
}

}  // namespace

// Each returns JSON, which is {"error": message} on failure, for mgpu_sim_free.

MGPU_EXPORT char* mgpu_sim_run(const HostLaunch* launch, const HostOptions* options) {
  return json_or_error([&] { return run(*launch, checked_options(options->seed, options->step_limit)); });
}

MGPU_EXPORT char* mgpu_sim_begin_recording(const HostOptions* options) {
  return json_or_error([&] { return begin_recording(checked_options(options->seed, options->step_limit)), "[]"; });
}

MGPU_EXPORT char* mgpu_sim_end_recording() { return json_or_error(end_recording); }

MGPU_EXPORT void mgpu_sim_free(char* text) { std::free(text); }

}  // namespace sim
