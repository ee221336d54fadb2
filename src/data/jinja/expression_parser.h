#pragma once

#include "data/jinja/lexer.h"
#include "data/jinja/syntax.h"

namespace bevatron::jinja {

/// How deep blocks and expressions may lie in one another.
inline constexpr int kMaxNesting = 100;

/// Counts one more level for as long as it lives.
class Level {
 public:
  Level(int& depth, int limit);
  ~Level() { --depth_; }
  Level(const Level&) = delete;
  Level& operator=(const Level&) = delete;

 private:
  int& depth_;
};

/// Walks over a template's tokens, and reads the expressions among them.
class ExpressionParser {
 public:
  /// Adds the names of variables to `program`.
  ExpressionParser(std::vector<Token> tokens, Program& program)
      : tokens_(std::move(tokens)), program_(program) {}

  const Token& peek(size_t ahead = 0) const;
  Token next();
  /// Whether the next token is this name or mark.
  bool is_at(std::string_view word, size_t ahead = 0) const;
  bool accept(std::string_view word);
  void expect(std::string_view word);
  Token expect(Token::Kind kind, std::string_view what);
  Level deeper() { return {depth_, kMaxNesting}; }

  Expression expression();
  /// One expression, or several between commas. In a `for` or an `if`, they hold no bare `if`.
  Expression tuple(bool with_choices = true);
  Expression variable();
  /// What `set`, `for` or `with` assigns to: names, or a namespace's attribute.
  Expression target();
  /// One filter of `subject`, after its bar.
  Expression filter(Expression subject);

  /// How often `varargs` or `kwargs` has been read.
  int extra_argument_reads() const { return extra_argument_reads_; }

 private:
  using Rule = Expression (ExpressionParser::*)();

  Expression joined(std::string_view word, Expression::Kind kind, Rule operand);
  Expression disjunction();
  Expression conjunction();
  Expression negation();
  std::optional<Operator> accept_operator(size_t level);
  Expression operations(size_t level);
  Expression unary();
  Expression primary();
  Expression number();
  Expression collection(Expression::Kind kind, std::string_view close);
  Expression with_postfixes(Expression owner);
  Expression subscript(Expression owner);
  Expression with_filters(Expression subject);
  Expression test(Expression subject);
  std::vector<Expression> with_arguments(Expression first);

  std::vector<Token> tokens_;
  Program& program_;
  size_t place_ = 0;
  int depth_ = 0;
  int extra_argument_reads_ = 0;
};

}  // namespace bevatron::jinja
