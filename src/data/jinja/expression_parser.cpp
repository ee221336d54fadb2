#include "data/jinja/expression_parser.h"

#include <algorithm>
#include <charconv>

#include "base/text.h"

namespace bevatron::jinja {
namespace {

using Form = Expression::Kind;
using Lexeme = Token::Kind;

struct Spelling {
  std::string_view word;
  Operator op;
  size_t level;  ///< A higher one binds more tightly. Comparisons have 0.
};

constexpr size_t kOperatorLevels = 5;
constexpr Spelling kOperators[] = {
    {"==", Operator::equal, 0},   {"!=", Operator::not_equal, 0},
    {"<", Operator::less, 0},     {"<=", Operator::less_or_equal, 0},
    {">", Operator::greater, 0},  {">=", Operator::greater_or_equal, 0},
    {"in", Operator::in, 0},      {"+", Operator::add, 1},
    {"-", Operator::subtract, 1}, {"~", Operator::concatenate, 2},
    {"*", Operator::multiply, 3}, {"/", Operator::divide, 3},
    {"%", Operator::modulo, 3},   {"//", Operator::floor_divide, 3},
    {"**", Operator::power, 4},
};

Expression constant(Value value) { return {.constant = std::move(value)}; }

Expression node(Form kind, std::vector<Expression> parts, std::string text = {}) {
  int height = 0;
  for (const Expression& part : parts) height = std::max(height, part.height);
  const Level above(height, kMaxNesting);
  return {.kind = kind, .parts = std::move(parts), .text = {std::move(text)}, .height = height};
}

/// Unlike a braced list, this copies no tree.
template <class... Parts>
std::vector<Expression> parts_of(Parts... given) {
  std::vector<Expression> parts;
  (parts.push_back(std::move(given)), ...);
  return parts;
}

}  // namespace

Level::Level(int& depth, int limit) : depth_(depth) {
  if (depth >= limit) fail<Refusal>("it nests more than {} levels deep", limit);
  ++depth;
}

const Token& ExpressionParser::peek(size_t ahead) const {
  return tokens_[std::min(place_ + ahead, tokens_.size() - 1)];
}

Token ExpressionParser::next() {
  Token token = peek();
  ++place_;
  return token;
}

bool ExpressionParser::is_at(std::string_view word, size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.kind == Lexeme::name || token.kind == Lexeme::mark) && token.text == word;
}

bool ExpressionParser::accept(std::string_view word) {
  if (!is_at(word)) return false;
  ++place_;
  return true;
}

void ExpressionParser::expect(std::string_view word) {
  if (!accept(word)) fail("'{}' is missing", word);
}

Token ExpressionParser::expect(Token::Kind kind, std::string_view what) {
  if (peek().kind == kind) return next();
  fail("{} is missing{}", what, peek().text.empty() ? "" : " before " + excerpt(peek().text));
}

Expression ExpressionParser::expression() {
  const Level level = deeper();
  Expression value = disjunction();
  while (accept("if")) {
    Expression condition = disjunction();
    Expression otherwise = accept("else") ? expression() : Expression();
    value =
        node(Form::choice, parts_of(std::move(condition), std::move(value), std::move(otherwise)));
  }
  return value;
}

Expression ExpressionParser::tuple(bool with_choices) {
  std::vector<Expression> items;
  do {
    if (!items.empty() && (peek().kind == Lexeme::close || is_at(")"))) break;
    items.push_back(with_choices ? expression() : disjunction());
    if (items.size() == 1 && !is_at(",")) return std::move(items[0]);
  } while (accept(","));
  return node(Form::tuple, std::move(items));
}

Expression ExpressionParser::variable() {
  Expression name{.kind = Form::variable, .text = {expect(Lexeme::name, "a name").text}};
  name.symbol = program_.symbols.emplace(name.text.bytes, program_.symbols.size()).first->second;
  if (name.symbol == Program::kVarargs || name.symbol == Program::kKwargs) ++extra_argument_reads_;
  return name;
}

Expression ExpressionParser::target() {
  const Level level = deeper();
  std::vector<Expression> names;
  do {
    if (accept("(")) {
      names.push_back(target());
      expect(")");
    } else {
      names.push_back(variable());
    }
    if (names.back().kind == Form::variable && accept(".")) {
      std::string attribute = expect(Lexeme::name, "a name").text;
      if (attribute.starts_with('_')) fail("a namespace's attribute cannot begin with _");
      names.back() = node(Form::attribute, parts_of(std::move(names.back())), std::move(attribute));
    }
  } while (accept(","));
  return names.size() == 1 ? std::move(names[0]) : node(Form::tuple, std::move(names));
}

Expression ExpressionParser::joined(std::string_view word, Form kind, Rule operand) {
  std::vector<Expression> operands;
  do {
    operands.push_back((this->*operand)());
  } while (accept(word));
  return operands.size() == 1 ? std::move(operands[0]) : node(kind, std::move(operands));
}

Expression ExpressionParser::disjunction() {
  return joined("or", Form::any, &ExpressionParser::conjunction);
}

Expression ExpressionParser::conjunction() {
  return joined("and", Form::all, &ExpressionParser::negation);
}

Expression ExpressionParser::negation() {
  if (!accept("not")) return operations(0);
  const Level level = deeper();
  return node(Form::negation, parts_of(negation()));
}

std::optional<Operator> ExpressionParser::accept_operator(size_t level) {
  if (level == 0 && is_at("not") && is_at("in", 1)) {
    place_ += 2;
    return Operator::not_in;
  }
  for (const Spelling& spelling : kOperators) {
    if (spelling.level == level && accept(spelling.word)) return spelling.op;
  }
  return std::nullopt;
}

Expression ExpressionParser::operations(size_t level) {
  if (level == kOperatorLevels) return with_filters(unary());
  std::vector<Expression> operands = parts_of(operations(level + 1));
  std::vector<Operator> operators;
  while (const std::optional<Operator> op = accept_operator(level)) {
    operators.push_back(*op);
    operands.push_back(operations(level + 1));
  }
  if (operators.empty()) return std::move(operands[0]);
  Expression chain = node(level == 0 ? Form::comparisons : Form::operations, std::move(operands));
  chain.operators = std::move(operators);
  return chain;
}

Expression ExpressionParser::unary() {
  if (!is_at("-") && !is_at("+")) return with_postfixes(primary());
  const Level level = deeper();
  const Operator op = next().text == "-" ? Operator::subtract : Operator::add;
  Expression sum = node(Form::operations, parts_of(constant(int64_t{0}), unary()));
  sum.operators = {op};
  return sum;
}

Expression ExpressionParser::number() {
  const Token token = next();
  const std::string_view digits = token.text;
  const auto parsed = [&](auto value) {
    if (std::from_chars(digits.begin(), digits.end(), value).ec != std::errc()) {
      refuse("the number " + excerpt(digits));
    }
    return constant(value);
  };
  return token.kind == Lexeme::integer ? parsed(int64_t{0}) : parsed(0.0);
}

Expression ExpressionParser::primary() {
  if (accept("true") || accept("True")) return constant(true);
  if (accept("false") || accept("False")) return constant(false);
  if (accept("none") || accept("None")) return constant(None());
  if (peek().kind == Lexeme::name) return variable();
  if (peek().kind == Lexeme::integer || peek().kind == Lexeme::real) return number();
  if (accept("[")) return collection(Form::list, "]");
  if (accept("{")) return collection(Form::dict, "}");
  if (accept("(")) {
    Expression inner = is_at(")") ? node(Form::tuple, {}) : tuple();
    expect(")");
    return inner;
  }
  std::string text = expect(Lexeme::string, "a value").text;
  while (peek().kind == Lexeme::string) text += next().text;
  return node(Form::string, {}, std::move(text));
}

Expression ExpressionParser::collection(Form kind, std::string_view close) {
  std::vector<Expression> parts;
  while (!accept(close)) {
    parts.push_back(expression());
    if (kind == Form::dict) {
      expect(":");
      parts.push_back(expression());
    }
    if (!is_at(close)) expect(",");
  }
  return node(kind, std::move(parts));
}

Expression ExpressionParser::with_postfixes(Expression owner) {
  while (true) {
    if (is_at("(")) {
      owner = node(Form::call, with_arguments(std::move(owner)));
    } else if (accept("[")) {
      owner = subscript(std::move(owner));
    } else if (!accept(".")) {
      return owner;
    } else if (peek().kind == Lexeme::integer) {
      owner = node(Form::item, parts_of(std::move(owner), number()));
    } else {
      owner =
          node(Form::attribute, parts_of(std::move(owner)), expect(Lexeme::name, "a name").text);
    }
  }
}

Expression ExpressionParser::subscript(Expression owner) {
  std::vector<Expression> parts = parts_of(std::move(owner));
  if (is_at("]")) fail("an index is missing");
  do {
    parts.push_back(is_at(":") || is_at("]") ? constant(None()) : expression());
  } while (parts.size() < 4 && accept(":"));
  expect("]");
  if (parts.size() == 2) return node(Form::item, std::move(parts));
  if (parts.size() == 3) parts.push_back(constant(None()));
  return node(Form::slice, std::move(parts));
}

std::vector<Expression> ExpressionParser::with_arguments(Expression first) {
  std::vector<Expression> parts = parts_of(std::move(first));
  if (!accept("(")) return parts;
  while (!accept(")")) {
    const bool is_named = peek().kind == Lexeme::name && is_at("=", 1);
    if (is_named || is_at("*") || is_at("**")) {
      std::string name = next().text;
      if (is_named) expect("=");
      parts.push_back(
          node(is_named ? Form::named : Form::spread, parts_of(expression()), std::move(name)));
    } else {
      parts.push_back(expression());
    }
    if (!is_at(")")) expect(",");
  }
  return parts;
}

Expression ExpressionParser::with_filters(Expression subject) {
  while (true) {
    if (accept("|")) {
      subject = filter(std::move(subject));
    } else if (accept("is")) {
      subject = test(std::move(subject));
    } else {
      return subject;
    }
  }
}

Expression ExpressionParser::filter(Expression subject) {
  const std::string name = expect(Lexeme::name, "a filter").text;
  Expression result = node(Form::filter, with_arguments(std::move(subject)), name);
  result.builtin = find_filter(name);
  return result;
}

Expression ExpressionParser::test(Expression subject) {
  const bool is_negated = accept("not");
  const std::string name = expect(Lexeme::name, "a test").text;
  const Lexeme kind = peek().kind;
  const bool has_bare_argument = (kind >= Lexeme::name && kind <= Lexeme::real && !is_at("else") &&
                                  !is_at("or") && !is_at("and")) ||
                                 is_at("[") || is_at("{");
  Expression result =
      node(Form::filter,
           has_bare_argument ? parts_of(std::move(subject), with_postfixes(primary()))
                             : with_arguments(std::move(subject)),
           name);
  result.builtin = find_test(name);
  if (!is_negated) return result;
  return node(Form::negation, parts_of(std::move(result)));
}

}  // namespace bevatron::jinja
