#include "sim/ptx/lexer.h"

namespace sim::ptx {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || c == '$'; }
bool is_name_part(char c) { return is_letter(c) || is_digit(c); }

}  // namespace

Token Lexer::next() {
  Token token = token_;
  advance();
  return token;
}

bool Lexer::accept(std::string_view text) {
  if (!at(text)) return false;
  advance();
  return true;
}

void Lexer::expect(std::string_view text) {
  if (!accept(text)) unexpected(cat("`", text, "`"));
}

std::string_view Lexer::expect(Token::Kind kind, std::string_view what) {
  if (!at(kind)) unexpected(what);
  return next().text;
}

void Lexer::unexpected(std::string_view wanted) const {
  fail(cat("expected ", wanted, ", found ",
           at(Token::Kind::end) ? "the end of the text" : cat("`", token_.text.substr(0, 60), "`")));
}

void Lexer::skip_blanks() {
  while (position_ < text_.size()) {
    char c = ahead();
    if (c == '/' && ahead(1) == '/') {
      position_ = std::min(text_.find('\n', position_), text_.size());
    } else if (c == '/' && ahead(1) == '*') {
      size_t end = text_.find("*/", position_ + 2);
      if (end == text_.npos) malformed(line_, "this comment is never closed");
      line_ += std::count(text_.begin() + position_, text_.begin() + end, '\n');
      position_ = end + 2;
    } else if (c == ' ' || (c >= '\t' && c <= '\r') || (c == 0 && position_ + 1 == text_.size())) {
      line_ += c == '\n';
      ++position_;
    } else {
      return;
    }
  }
}

void Lexer::scan_name(bool with_dots) {
  for (++position_;; ++position_) {
    if (ahead() == ':' && ahead(1) == ':') ++position_;
    else if (!is_name_part(ahead()) && !(with_dots && ahead() == '.')) return;
  }
}

void Lexer::scan_number() {
  bool decimal = !is_letter(ahead(1)) || ahead(1) == 'e' || ahead(1) == 'E';
  while (is_name_part(ahead()) || ahead() == '.') {
    bool signed_exponent = decimal && (ahead() == 'e' || ahead() == 'E') && (ahead(1) == '+' || ahead(1) == '-');
    position_ += signed_exponent ? 2 : 1;
  }
}

void Lexer::scan_string() {
  for (++position_; ahead() != '"'; position_ += ahead() == '\\' ? 2 : 1)
    if (position_ >= text_.size() || ahead() == '\n') malformed(line_, "this string is never closed");
  ++position_;
}

void Lexer::advance() {
  skip_blanks();
  size_t start = position_;
  char c = ahead();
  token_.line = line_;
  if (position_ >= text_.size()) {
    token_.kind = Token::Kind::end;
  } else if (is_letter(c) || (c == '%' && is_name_part(ahead(1)))) {
    token_.kind = Token::Kind::word;
    scan_name(true);
  } else if (c == '.' && is_name_part(ahead(1))) {
    token_.kind = Token::Kind::directive;
    scan_name(false);
  } else if (is_digit(c)) {
    token_.kind = Token::Kind::number;
    scan_number();
  } else if (c == '"') {
    token_.kind = Token::Kind::string;
    scan_string();
  } else {
    if (c < '!' || c > '~') malformed(line_, cat("the byte ", Hex{u8(c)}, " cannot stand here"));
    token_.kind = Token::Kind::symbol;
    position_ += (c == '<' || c == '>') && ahead(1) == c ? 2 : 1;
  }
  token_.text = text_.substr(start, position_ - start);
}

std::string unquote(std::string_view token) {
  std::string out;
  auto is_octal = [&](size_t i) { return token[i] >= '0' && token[i] <= '7'; };
  for (size_t i = 1; i + 1 < token.size(); ++i) {
    if (token[i] == '\\' && i + 4 < token.size() && is_octal(i + 1) && is_octal(i + 2) && is_octal(i + 3)) {
      out += char((token[i + 1] - '0') * 64 + (token[i + 2] - '0') * 8 + token[i + 3] - '0');
      i += 3;
    } else {
      out += token[i += token[i] == '\\'];
    }
  }
  return out;
}

}  // namespace sim::ptx
