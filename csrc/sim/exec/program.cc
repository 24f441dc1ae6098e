#include "sim/exec/linker.h"

namespace sim {

std::optional<u64> Program::directive(const std::string& name) const {
  auto found = directives.find(name);
  if (found == directives.end()) return std::nullopt;
  u64 product = 1;
  for (u64 value : found->second) product *= value;
  return product;
}

SourceLine Program::source_of(const Instruction& instruction) const {
  return instruction.location < 0 ? SourceLine{"<ptx>", u32(instruction.ptx_line)}
                                  : locations[instruction.location].source;
}

std::string Program::where(const Instruction& instruction) const {
  constexpr int kMaxCallers = 6;
  SourceLine source = source_of(instruction);
  std::string callers;
  int location = instruction.location;
  for (int depth = 0; location >= 0 && depth < kMaxCallers && (location = locations[location].caller) >= 0; ++depth)
    callers += cat(depth ? ", " : " (from ", locations[location].source.file, ":", locations[location].source.line);
  return cat(source.file, ":", source.line, callers, callers.empty() ? "" : ")");
}

std::shared_ptr<const Program> load_program(std::string_view ptx, std::string_view entry) {
  ptx::Module module = ptx::parse(ptx);
  auto kernel = module.functions.find(entry);
  if (kernel == module.functions.end() || !kernel->second.is_entry || !kernel->second.has_body) {
    std::string known;
    for (const auto& [name, function] : module.functions)
      if (function.is_entry && function.has_body) known += cat(known.empty() ? "" : ", ", name);
    throw InputError(
        cat("the PTX has no kernel named `", entry, "`; its kernels are: ", known.empty() ? "none" : known));
  }
  auto program = std::make_shared<Program>();
  program->architecture = module.architecture;
  for (const auto& [name, values] : kernel->second.directives) program->directives[std::string(name)] = values;
  for (const ptx::Location& location : module.locations) {
    auto file = module.files.find(location.file);
    std::string name = file == module.files.end() ? cat("<file ", location.file, ">") : file->second.substr(0, 4096);
    program->locations.push_back({{name, location.line}, location.caller});
  }
  Linker(module, *program).link(kernel->second);
  return program;
}

}  // namespace sim
