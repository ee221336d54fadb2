#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "data/jinja/builtins.h"
#include "data/jinja/operators.h"

// A parsed template.

namespace bevatron::jinja {

/// The number of a variable's name.
using Symbol = size_t;

struct Expression {
  enum class Kind {
    constant,     ///< `constant`
    string,       ///< `text`
    variable,     ///< `symbol`, named `text`
    list,         ///< parts: the items
    tuple,        ///< parts: the items
    dict,         ///< parts: key, value, key, value, ...
    attribute,    ///< parts: the owner of `text`
    item,         ///< parts: owner, key
    slice,        ///< parts: owner, start, stop, step
    call,         ///< parts: the function, and its arguments
    filter,       ///< A test too. parts: the subject of `builtin`, named `text`, and its arguments
    named,        ///< An argument. parts: the value of `text`
    spread,       ///< An argument. parts: the value after `text`, which is "*" or "**"
    operations,   ///< parts: operands, with `operators` between them, from the left
    comparisons,  ///< The same, where each compares its two neighbours
    all,          ///< parts: the operands of `and`
    any,          ///< parts: the operands of `or`
    negation,     ///< parts: the operand of `not`
    choice,       ///< parts: the condition, and the values if true and if false
    captured,     ///< The text of the block that is being filtered
  };

  Kind kind = Kind::constant;
  std::vector<Expression> parts;
  Text text;
  Value constant;
  Symbol symbol = 0;
  const Builtin* builtin = nullptr;
  std::vector<Operator> operators;
  int height = 1;
};

struct Statement;
using Block = std::vector<Statement>;

struct Statement {
  enum class Kind {
    print,       ///< expressions: the value
    branches,    ///< A block for each of the expressions, and one for `else`
    loop,        ///< expressions: target, items, any condition; blocks: body, `else`
    assignment,  ///< expressions: value, target
    capture,     ///< expressions: filters, and a target unless it is printed; blocks: body
    macro,       ///< expressions: its name, then each parameter and its default; blocks: body
    with,        ///< expressions: target, value, target, value, ...; blocks: body
    generation,  ///< blocks: body
    leave_loop,
    next_item,
  };

  Kind kind;
  int line;
  std::vector<Expression> expressions;
  std::vector<Block> blocks;
  bool takes_more = false;  ///< A macro that reads `varargs` or `kwargs`.
};

struct Program {
  static constexpr Symbol kLoop = 0;
  static constexpr Symbol kVarargs = 1;
  static constexpr Symbol kKwargs = 2;

  Block body;
  std::map<std::string, Symbol, std::less<>> symbols{
      {"loop", kLoop}, {"varargs", kVarargs}, {"kwargs", kKwargs}};
  bool marks_generation = false;
};

/// An error names the line.
Program parse_program(std::string_view source);

/// `variables` are the names that the template may read, with their values.
Text run_program(const Program& program, const Entries& variables, Run& run);

}  // namespace bevatron::jinja
