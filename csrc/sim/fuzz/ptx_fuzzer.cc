// A libFuzzer target: any text either is refused with an InputError, or loads and runs without harming the process.
#include "sim/check/checker.h"
#include "sim/ptx/syntax.h"

namespace sim {
namespace {

constexpr u64 kLargestRun = 1 << 16;  // In slots or bytes. Larger kernels are only loaded, to keep each input quick.

void run(const Program& program) {
  u64 bytes = program.kernel().frame_bytes;
  for (const GlobalVariable& variable : program.globals) bytes += variable.bytes;
  if (bytes > kLargestRun || program.slots > kLargestRun) return;
  Shape shape{{1}, {u32(program.directive(".reqntid").value_or(128))}, {}, 32768};
  Grid grid(program, shape, {.make_observer = make_checker, .seed = program.code.size() % 2, .step_limit = 500});
  std::vector<u8> buffer(4096);
  std::vector<u64> words(kLargestRun / 8, grid.add_buffer("the buffer", buffer.data(), buffer.size(), true, true));
  for (size_t i = 0; i < program.kernel().parameters.size(); ++i)
    grid.set_parameter(i, words.data(), program.kernel().parameters[i].bytes);
  grid.run();
  grid.report.json();
}

}  // namespace
}  // namespace sim

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  std::string_view text(reinterpret_cast<const char*>(data), size);
  try {
    for (const auto& [name, function] : sim::ptx::parse(text).functions)
      if (function.is_entry) sim::run(*sim::load_program(text, name));
  } catch (const sim::InputError&) {
  }
  return 0;
}
