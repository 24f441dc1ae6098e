// Parses operands, constant expressions and initializers (PTX ISA 4.5, 5.4.4 and 6).
#pragma once

#include "sim/ptx/lexer.h"
#include "sim/ptx/syntax.h"

namespace sim::ptx {

// In a `call`, parentheses hold a list; elsewhere they group an expression.
Term parse_operand(Lexer& lexer, bool in_call, int depth = 0);
u64 parse_integer(Lexer& lexer);
// Appends the values of nested braces in order.
void parse_initializer(Lexer& lexer, std::vector<Term>& values, int depth = 0);

}  // namespace sim::ptx
