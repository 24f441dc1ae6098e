#include "sim/base.h"

#include <charconv>

namespace sim {

void Piece::append_to(std::string& out) const {
  char digits[24];
  switch (kind_) {
    case Kind::text: out += text_; break;
    case Kind::number: out += std::to_string(number_); break;
    case Kind::signed_number: out += std::to_string(s64(number_)); break;
    case Kind::hex: out.append("0x").append(digits, std::to_chars(digits, std::end(digits), number_, 16).ptr); break;
  }
}

std::string join(std::initializer_list<Piece> pieces) {
  std::string out;
  for (const Piece& piece : pieces) piece.append_to(out);
  return out;
}

void malformed(int ptx_line, const std::string& message) {
  throw InputError(cat("PTX line ", ptx_line, ": ", message));
}

}  // namespace sim
