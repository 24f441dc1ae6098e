// Splits PTX text into tokens (PTX ISA 4).
#pragma once

#include "sim/base.h"

namespace sim::ptx {

struct Token {
  enum class Kind { end, word, directive, number, string, symbol };
  Kind kind = Kind::end;
  std::string_view text;
  int line = 1;
};

class Lexer {
 public:
  explicit Lexer(std::string_view text) : text_(text) { advance(); }

  const Token& peek() const { return token_; }
  bool at(Token::Kind kind) const { return token_.kind == kind; }
  bool at(std::string_view text) const { return token_.text == text; }
  Token next();
  bool accept(std::string_view text);
  void expect(std::string_view text);
  std::string_view expect(Token::Kind kind, std::string_view what);
  [[noreturn]] void unexpected(std::string_view wanted) const;
  [[noreturn]] void fail(const std::string& message) const { malformed(token_.line, message); }

 private:
  char ahead(size_t distance = 0) const {
    return position_ + distance < text_.size() ? text_[position_ + distance] : 0;
  }
  void skip_blanks();
  void scan_name(bool with_dots);
  void scan_number();
  void scan_string();
  void advance();

  std::string_view text_;
  size_t position_ = 0;
  int line_ = 1;
  Token token_;
};

// The text of a string token, without quotes and escapes.
std::string unquote(std::string_view token);

}  // namespace sim::ptx
