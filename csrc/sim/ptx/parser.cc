// Parses directives, declarations and statements (PTX ISA 4.3, 5.4 and 11).
#include "sim/ptx/terms.h"

namespace sim::ptx {
namespace {

std::optional<Space> space_named(std::string_view directive) {
  static constexpr std::pair<std::string_view, Space> kSpaces[] = {
      {".reg", Space::reg},     {".global", Space::global}, {".shared", Space::shared},
      {".local", Space::local}, {".param", Space::param},   {".const", Space::constant}};
  for (auto [name, space] : kSpaces)
    if (name == directive) return space;
  return std::nullopt;
}

class Parser {
 public:
  explicit Parser(std::string_view text) : lexer_(text) {}

  Module parse_module() {
    while (!lexer_.at(Token::Kind::end)) parse_top_level();
    return std::move(module_);
  }

 private:
  void parse_top_level() {
    for (std::string_view ignored : {".visible", ".extern", ".weak", ".common", ";"})
      if (lexer_.accept(ignored)) return;
    if (lexer_.accept(".version")) {
      lexer_.expect(Token::Kind::number, "a version");
    } else if (lexer_.accept(".target")) {
      parse_target();
    } else if (lexer_.accept(".address_size")) {
      if (parse_integer(lexer_) != 64) lexer_.fail("only `.address_size 64` is supported");
    } else if (lexer_.accept(".section")) {
      skip_past("}");
    } else if (lexer_.at(".entry") || lexer_.at(".func")) {
      parse_function();
    } else if (space_named(lexer_.peek().text)) {
      for (Variable& variable : parse_declaration()) module_.variables.push_back(std::move(variable));
    } else if (!parse_annotation()) {
      lexer_.unexpected("a directive");
    }
  }

  void parse_target() {
    do {
      std::string_view name = lexer_.expect(Token::Kind::word, "a target");
      if (name.starts_with("sm_")) module_.architecture = std::atoi(std::string(name.substr(3, 3)).c_str());
    } while (lexer_.accept(","));
  }

  void skip_past(std::string_view last) {
    while (!lexer_.at(last) && !lexer_.at(Token::Kind::end)) lexer_.next();
    lexer_.expect(last);
  }

  // Directives that may stand both inside and outside functions.
  bool parse_annotation() {
    if (lexer_.accept(".pragma")) {
      parse_pragma();
    } else if (lexer_.accept(".file")) {
      u32 index = parse_integer(lexer_);
      std::string path = unquote(lexer_.expect(Token::Kind::string, "a file name"));
      if (lexer_.at(Token::Kind::string)) {  // The first string was the directory.
        std::string name = unquote(lexer_.next().text);
        path = name.starts_with('/') || path.empty() ? name : cat(path, "/", name);
      }
      module_.files[index] = path;
      while (lexer_.accept(",")) parse_integer(lexer_);
    } else if (lexer_.accept(".loc")) {
      parse_location();
    } else {
      return false;
    }
    return true;
  }

  void parse_pragma() {
    constexpr std::string_view kUsedBytes = "used_bytes_mask ";
    do {
      std::string text = unquote(lexer_.expect(Token::Kind::string, "a string"));
      if (text.starts_with(kUsedBytes)) used_bytes_ = std::strtoull(text.c_str() + kUsedBytes.size(), nullptr, 0);
    } while (lexer_.accept(","));
    lexer_.expect(";");
  }

  using Position = std::array<u64, 3>;  // file, line, column
  Position parse_position() { return {parse_integer(lexer_), parse_integer(lexer_), parse_integer(lexer_)}; }

  int add_location(Position position, int caller) {
    module_.locations.push_back({u32(position[0]), u32(position[1]), caller});
    return latest_at_[position] = module_.locations.size() - 1;
  }

  void parse_location() {
    Position position = parse_position();
    int caller = -1;
    while (lexer_.accept(",")) {
      if (lexer_.accept("inlined_at")) {
        Position site = parse_position();
        caller = latest_at_.contains(site) ? latest_at_[site] : add_location(site, -1);
      } else {
        lexer_.expect("function_name");
        parse_operand(lexer_, false);
      }
    }
    int location = add_location(position, caller);
    if (position[1] != 0) location_ = location;  // Line 0 marks generated code: the line before says more.
  }

  Variable parse_attributes() {
    Variable variable;
    variable.line = lexer_.peek().line;
    std::optional<Space> space = space_named(lexer_.peek().text);
    if (!space) lexer_.unexpected("a state space");
    variable.space = *space;
    lexer_.next();
    bool typed = false, describes_pointee = false;
    while (lexer_.at(Token::Kind::directive)) {
      std::string_view word = lexer_.next().text;
      if (std::optional<Type> type = type_named(word.substr(1))) {
        variable.type = *type;
        typed = true;
      } else if (word == ".align") {
        u64 align = parse_integer(lexer_);
        if (!std::has_single_bit(align) || align > 1 << 20) lexer_.fail("an alignment is a power of two up to 2^20");
        if (!describes_pointee) variable.align = align;
      } else if (word == ".v2" || word == ".v4") {
        if (variable.space == Space::reg) lexer_.fail("vector registers are not supported: use `{a, b}` operands");
        variable.count = word[2] - '0';
      } else if (word == ".attribute") {
        skip_past(")");
      } else if (word == ".ptr") {
        describes_pointee = true;
      } else if (!describes_pointee || !space_named(word)) {
        lexer_.fail(cat("`", word, "` is not supported in a declaration"));
      }
    }
    if (!typed) lexer_.unexpected("a type");
    return variable;
  }

  Variable parse_declarator(Variable variable) {
    variable.name = lexer_.expect(Token::Kind::word, "a name");
    if (lexer_.accept("<")) {
      variable.range = std::min<u64>(parse_integer(lexer_), ~u32{0});
      lexer_.expect(">");
    }
    while (lexer_.accept("[")) {
      u64 extent = lexer_.at("]") ? 0 : parse_integer(lexer_);
      if (extent > kMaxVariableBytes || variable.bytes() * extent > kMaxVariableBytes)
        lexer_.fail(cat("`", variable.name, "` is larger than the limit of ", kMaxVariableBytes, " bytes"));
      variable.count *= extent;
      lexer_.expect("]");
    }
    if (lexer_.accept("=")) {
      parse_initializer(lexer_, variable.initializer);
      if (variable.count == 0) variable.count = variable.initializer.size();
      if (variable.initializer.size() > variable.count) lexer_.fail(cat("`", variable.name, "` has too many values"));
    }
    return variable;
  }

  std::vector<Variable> parse_declaration() {
    Variable attributes = parse_attributes();
    std::vector<Variable> variables;
    do variables.push_back(parse_declarator(attributes));
    while (lexer_.accept(","));
    lexer_.expect(";");
    return variables;
  }

  static void declare(Scope& scope, Variable variable) {
    int line = variable.line;
    std::string_view name = variable.name;
    if (!scope.variables.emplace(name, std::move(variable)).second)
      malformed(line, cat("`", name, "` is declared twice"));
  }

  std::vector<std::string_view> parse_parameters(Scope& scope) {
    std::vector<std::string_view> names;
    if (!lexer_.accept("(") || lexer_.accept(")")) return names;
    do {
      Variable variable = parse_declarator(parse_attributes());
      names.push_back(variable.name);
      declare(scope, std::move(variable));
    } while (lexer_.accept(","));
    lexer_.expect(")");
    return names;
  }

  void parse_function() {
    Function function;
    function.line = lexer_.peek().line;
    function.is_entry = lexer_.next().text == ".entry";
    Scope& outermost = function.scopes.emplace_back();
    function.results = parse_parameters(outermost);
    function.name = lexer_.expect(Token::Kind::word, "a function name");
    function.parameters = parse_parameters(outermost);
    while (lexer_.at(Token::Kind::directive)) {
      if (parse_annotation()) continue;
      std::vector<u64>& values = function.directives[lexer_.next().text];
      if (!lexer_.at(Token::Kind::number)) continue;
      do values.push_back(parse_integer(lexer_));
      while (lexer_.accept(","));
    }
    location_ = -1;
    function.has_body = !lexer_.accept(";");
    if (function.has_body) parse_block(function, 0, 0);
    Function& known = module_.functions[function.name];
    if (known.has_body && function.has_body) malformed(function.line, cat("`", function.name, "` is defined twice"));
    if (!known.has_body) known = std::move(function);
  }

  void parse_block(Function& function, int parent, int depth) {
    if (depth >= kMaxNesting) lexer_.fail(cat("blocks nest more than ", kMaxNesting, " deep"));
    lexer_.expect("{");
    int scope = function.scopes.size();
    function.scopes.emplace_back().parent = parent;
    while (!lexer_.accept("}")) {
      if (lexer_.at("{")) {
        parse_block(function, scope, depth + 1);
      } else if (space_named(lexer_.peek().text)) {
        for (Variable& variable : parse_declaration()) declare(function.scopes[scope], std::move(variable));
      } else if (!lexer_.accept(";") && !parse_annotation()) {
        parse_statement(function, scope);
      }
    }
  }

  void parse_label(Function& function, Scope& scope, std::string_view name) {
    if (lexer_.accept(".branchtargets")) {
      do scope.branch_tables[name].push_back(lexer_.expect(Token::Kind::word, "a label"));
      while (lexer_.accept(","));
    } else if (lexer_.accept(".callprototype") || lexer_.accept(".calltargets")) {
      skip_past(";");
    } else if (!scope.labels.emplace(name, function.body.size()).second) {
      lexer_.fail(cat("the label `", name, "` is defined twice"));
    }
  }

  void parse_statement(Function& function, int scope) {
    Statement statement;
    statement.line = lexer_.peek().line;
    statement.scope = scope;
    statement.location = location_;
    if (lexer_.accept("@")) statement.guard = parse_operand(lexer_, false);
    std::string_view word = lexer_.expect(Token::Kind::word, "an instruction");
    if (!statement.guard && lexer_.accept(":")) return parse_label(function, function.scopes[scope], word);
    statement.opcode = word;
    statement.used_bytes = std::exchange(used_bytes_, ~u64{0});
    while (lexer_.at(Token::Kind::directive)) statement.opcode += lexer_.next().text;
    if (!lexer_.at(";")) {
      do statement.operands.push_back(parse_operand(lexer_, word.starts_with("call")));
      while (lexer_.accept(","));
    }
    lexer_.expect(";");
    function.body.push_back(std::move(statement));
  }

  Lexer lexer_;
  Module module_;
  std::map<Position, int> latest_at_;
  int location_ = -1;
  u64 used_bytes_ = ~u64{0};
};

}  // namespace

Module parse(std::string_view text) {
  if (text.size() > kMaxTextBytes)
    throw InputError(cat("the PTX has ", text.size(), " bytes; the limit is ", kMaxTextBytes));
  return Parser(text).parse_module();
}

}  // namespace sim::ptx
