#include "sim/ptx/terms.h"

#include <charconv>

namespace sim::ptx {
namespace {

using Kind = Term::Kind;

Term term_of(Kind kind, u64 value = 0) {
  Term term;
  term.kind = kind;
  term.value = value;
  return term;
}

void check_depth(const Lexer& lexer, int depth) {
  if (depth > kMaxNesting) lexer.fail(cat("an operand nests more than ", kMaxNesting, " deep"));
}

Term parse_number(Lexer& lexer) {
  if (!lexer.at(Token::Kind::number)) lexer.unexpected("an operand");
  Token token = lexer.next();
  std::string_view text = token.text;
  auto read = [&](std::string_view digits, auto value, auto format) {
    auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value, format);
    if (error != std::errc() || end != digits.data() + digits.size())
      malformed(token.line, cat("`", token.text.substr(0, 60), "` is not a number that fits 64 bits"));
    return value;
  };
  char prefix = text.size() > 2 && text[0] == '0' ? text[1] | 0x20 : 0;
  if (prefix == 'f' && text.size() == 10) return term_of(Kind::f32, read(text.substr(2), u64{}, 16));
  if (prefix == 'd' && text.size() == 18) return term_of(Kind::f64, read(text.substr(2), u64{}, 16));
  if (prefix != 'x' && text.find_first_of(".eE") != text.npos)
    return term_of(Kind::f64, std::bit_cast<u64>(read(text, 0.0, std::chars_format::general)));
  if (text.ends_with('U')) text.remove_suffix(1);
  if (prefix == 'x' || prefix == 'b')
    return term_of(Kind::integer, read(text.substr(2), u64{}, prefix == 'x' ? 16 : 2));
  return term_of(Kind::integer, read(text, u64{}, text[0] == '0' ? 8 : 10));
}

int precedence(std::string_view op) {
  static constexpr std::pair<std::string_view, int> kLevels[] = {{"*", 6},  {"/", 6},  {"%", 6}, {"+", 5}, {"-", 5},
                                                                 {"<<", 4}, {">>", 4}, {"&", 3}, {"^", 2}, {"|", 1}};
  for (auto [name, level] : kLevels)
    if (name == op) return level;
  return 0;
}

u64 apply(const Lexer& lexer, char op, u64 a, u64 b) {
  if ((op == '/' || op == '%') && b == 0) lexer.fail("a constant is divided by zero");
  switch (op) {
    case '*': return a * b;
    case '/': return s64(b) == -1 ? -a : u64(s64(a) / s64(b));
    case '%': return a % b;
    case '+': return a + b;
    case '-': return a - b;
    case '<': return a << (b & 63);
    case '>': return s64(a) >> (b & 63);
    case '&': return a & b;
    case '^': return a ^ b;
    default: return a | b;
  }
}

Term parse_expression(Lexer& lexer, int depth, int above = 0);

Term parse_unary(Lexer& lexer, int depth) {
  check_depth(lexer, depth);
  if (lexer.accept("+")) return parse_unary(lexer, depth + 1);
  if (lexer.accept("(")) {
    Term inner = parse_expression(lexer, depth + 1);
    lexer.expect(")");
    return inner;
  }
  if (lexer.accept("WARP_SZ")) return term_of(Kind::integer, kLanes);
  bool minus = lexer.accept("-");
  if (!minus && !lexer.accept("~")) return parse_number(lexer);
  Term term = parse_unary(lexer, depth + 1);
  if (term.kind == Kind::integer) term.value = minus ? -term.value : ~term.value;
  else term.value ^= u64{1} << (term.kind == Kind::f32 ? 31 : 63);
  return term;
}

Term parse_expression(Lexer& lexer, int depth, int above) {
  Term left = parse_unary(lexer, depth);
  while (lexer.at(Token::Kind::symbol) && precedence(lexer.peek().text) > above) {
    std::string_view op = lexer.next().text;
    Term right = parse_expression(lexer, depth + 1, precedence(op));
    if (left.kind != Kind::integer || right.kind != Kind::integer) lexer.fail("only integer constants can be combined");
    left.value = apply(lexer, op[0], left.value, right.value);
  }
  return left;
}

u64 parse_offset(Lexer& lexer) {
  if (!lexer.at("+") && !lexer.at("-")) return 0;
  Term offset = parse_expression(lexer, 0);
  if (offset.kind != Kind::integer) lexer.fail("an offset must be an integer");
  return offset.value;
}

Term parse_name(Lexer& lexer) {
  Term term = term_of(Kind::name);
  term.negated = lexer.accept("!");
  term.name = lexer.expect(Token::Kind::word, "a name");
  term.value = parse_offset(lexer);
  return term;
}

Term parse_items(Lexer& lexer, Kind kind, std::string_view close, int depth) {
  Term term = term_of(kind);
  if (lexer.accept(close)) return term;
  do term.items.push_back(parse_operand(lexer, false, depth + 1));
  while (lexer.accept(","));
  lexer.expect(close);
  return term;
}

Term parse_address(Lexer& lexer, int depth) {
  Term term = lexer.at(Token::Kind::word) ? parse_name(lexer) : parse_expression(lexer, depth);
  term.kind = Kind::address;
  while (lexer.accept(",")) term.items.push_back(parse_operand(lexer, false, depth + 1));
  lexer.expect("]");
  return term;
}

}  // namespace

u64 parse_integer(Lexer& lexer) {
  if (!lexer.at(Token::Kind::number)) lexer.unexpected("an integer");
  Term term = parse_number(lexer);
  if (term.kind != Kind::integer) lexer.fail("expected an integer, found a fraction");
  return term.value;
}

Term parse_operand(Lexer& lexer, bool in_call, int depth) {
  check_depth(lexer, depth);
  if (lexer.accept("[")) return parse_address(lexer, depth);
  if (in_call && lexer.accept("(")) return parse_items(lexer, Kind::list, ")", depth);
  bool is_name = lexer.at("!") || (lexer.at(Token::Kind::word) && !lexer.at("WARP_SZ"));
  if (!is_name && !lexer.at("{")) return parse_expression(lexer, depth);
  Term first = lexer.accept("{") ? parse_items(lexer, Kind::vector, "}", depth) : parse_name(lexer);
  if (!lexer.accept("|")) return first;
  Term pair = term_of(Kind::pair);
  pair.items = {std::move(first), parse_name(lexer)};
  return pair;
}

void parse_initializer(Lexer& lexer, std::vector<Term>& values, int depth) {
  check_depth(lexer, depth);
  if (lexer.accept("{")) {
    if (lexer.accept("}")) return;
    do parse_initializer(lexer, values, depth + 1);
    while (lexer.accept(","));
    return lexer.expect("}");
  }
  if (lexer.accept("generic")) {
    lexer.expect("(");
    Term& term = values.emplace_back(parse_name(lexer));
    lexer.expect(")");
    term.generic = true;
    term.value += parse_offset(lexer);
    return;
  }
  Term term = lexer.at(Token::Kind::word) ? parse_name(lexer) : parse_expression(lexer, depth);
  if (term.kind != Kind::integer || !term.value || !lexer.accept("(")) return values.push_back(std::move(term));
  size_t first = values.size();
  parse_initializer(lexer, values, depth + 1);
  lexer.expect(")");
  if (values.size() > first) values.back().byte = std::countr_zero(term.value) / 8;
}

}  // namespace sim::ptx
