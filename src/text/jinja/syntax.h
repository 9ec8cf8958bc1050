#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "text/jinja/value.h"

namespace bellows::jinja {

struct Expression {
  enum class Kind : uint8_t {
    Constant,     // value
    Variable,     // name
    List,         // [operands...]
    Tuple,        // (operands...)
    Dict,         // {key, value, key, value...}
    Item,         // object[key] or object.key
    Slice,        // object[start:stop:step]
    Call,         // callee(arguments...)
    Filter,       // subject | name(arguments...)
    Test,         // subject is name(arguments...)
    Named,        // name=operand, among arguments or a macro's parameters
    Not,          // not operand
    Negate,       // -operand
    And,          // left and right
    Or,           // left or right
    Arithmetic,   // left name right
    Comparison,   // a < b <= c: the first value, then each other in a Named whose name is the operator
    Conditional,  // first if second else third
  };

  Kind kind = Kind::Constant;
  std::string name;
  std::vector<Expression> operands;  // in the order written
  Value value;
  int height = 1;  // of the tree; the parser limits it
};

struct Statement;
using Block = std::vector<Statement>;

struct Statement {
  enum class Kind : uint8_t {
    Output,   // {{ value }}, or plain text
    If,       // if value: body, else: otherwise
    For,      // for target in value if condition: body, else: otherwise
    Set,      // target = value
    Capture,  // target = what body prints
    Macro,    // target is its name, and value a Tuple of its parameters
    Group,    // just the body
    Break,
    Continue,
  };

  Kind kind;
  int line;
  Expression target;
  Expression value;
  Expression condition;
  Block body;
  Block otherwise;
};

struct Program {
  Block body;
};

}  // namespace bellows::jinja
