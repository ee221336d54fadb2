// Reads a template's statements.

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "data/jinja/expression_parser.h"

namespace bevatron::jinja {
namespace {

class StatementParser {
 public:
  StatementParser(std::string_view source, Program& program)
      : in_(tokenize(source), program), program_(program) {}

  Block parse() {
    try {
      return block({});
    } catch (const Error& error) {
      fail("line {}: {}", in_.peek().line, error.what());
    }
  }

 private:
  using Is = Statement::Kind;

  /// Reads up to a tag that begins with one of `ends`, whose name is then next.
  Block block(std::initializer_list<std::string_view> ends) {
    const Level level = in_.deeper();
    Block statements;
    for (Token token = in_.next(); token.kind != Token::Kind::end; token = in_.next()) {
      Statement statement{Is::print, token.line};
      if (token.kind == Token::Kind::data) {
        statement.expressions.push_back(
            {.kind = Expression::Kind::string, .text = {std::move(token.text)}});
        statements.push_back(std::move(statement));
        continue;
      }
      if (token.kind == Token::Kind::open_print) {
        statement.expressions.push_back(in_.tuple());
      } else if (std::ranges::any_of(ends, [&](auto end) { return in_.is_at(end); })) {
        return statements;
      } else {
        read_tag(statement);
      }
      close();
      statements.push_back(std::move(statement));
    }
    if (ends.size() > 0) fail("{{% {} %}} is missing", *ends.begin());
    return statements;
  }

  void close() { in_.expect(Token::Kind::close, "the end of the tag"); }

  /// Closes the open tag, adds the block after it, and gives the name of the tag that ends that.
  std::string add_block(Statement& statement, std::initializer_list<std::string_view> ends) {
    in_.accept(":");
    close();
    statement.blocks.push_back(block(ends));
    return in_.next().text;
  }

  /// The same for a block from which no `break` leads out.
  void add_closed_block(Statement& statement, std::string_view end) {
    const int loops = std::exchange(loops_, 0);
    add_block(statement, {end});
    loops_ = loops;
  }

  void read_tag(Statement& statement) {
    const std::string name = in_.expect(Token::Kind::name, "a tag's name").text;
    if (name == "if") return read_branches(statement);
    if (name == "for") return read_loop(statement);
    if (name == "set") return read_assignment(statement);
    if (name == "macro") return read_macro(statement);
    if (name == "with") return read_with(statement);
    if (name == "filter") {
      statement.kind = Is::capture;
      statement.expressions.push_back(block_filters(true));
      add_closed_block(statement, "endfilter");
    } else if (name == "generation") {
      statement.kind = Is::generation;
      program_.marks_generation = true;
      add_closed_block(statement, "endgeneration");
    } else if (name == "break" || name == "continue") {
      if (loops_ == 0) fail("{{% {} %}} stands outside a loop", name);
      statement.kind = name == "break" ? Is::leave_loop : Is::next_item;
    } else if (name.starts_with("end") || name == "else" || name == "elif") {
      fail("the tag {} is out of place", excerpt(name));
    } else {
      refuse("the tag " + excerpt(name));
    }
  }

  void read_branches(Statement& statement) {
    statement.kind = Is::branches;
    std::string end;
    do {
      statement.expressions.push_back(in_.tuple(false));
      end = add_block(statement, {"endif", "elif", "else"});
    } while (end == "elif");
    if (end == "else") add_block(statement, {"endif"});
  }

  void read_loop(Statement& statement) {
    statement.kind = Is::loop;
    statement.expressions.push_back(in_.target());
    in_.expect("in");
    statement.expressions.push_back(in_.tuple(false));
    if (in_.accept("if")) statement.expressions.push_back(in_.expression());
    if (in_.is_at("recursive")) refuse("a recursive loop");
    ++loops_;
    const std::string end = add_block(statement, {"endfor", "else"});
    --loops_;
    if (end == "else") add_block(statement, {"endfor"});
  }

  Expression block_filters(bool starts_without_bar) {
    Expression filters{.kind = Expression::Kind::captured};
    while (std::exchange(starts_without_bar, false) || in_.accept("|")) {
      filters = in_.filter(std::move(filters));
    }
    return filters;
  }

  void read_assignment(Statement& statement) {
    Expression target = in_.target();
    const bool has_value = in_.accept("=");
    statement.kind = has_value ? Is::assignment : Is::capture;
    statement.expressions.push_back(has_value ? in_.tuple() : block_filters(false));
    statement.expressions.push_back(std::move(target));
    if (!has_value) add_closed_block(statement, "endset");
  }

  void read_macro(Statement& statement) {
    statement.kind = Is::macro;
    statement.expressions.push_back(in_.variable());
    in_.expect("(");
    while (!in_.accept(")")) {
      statement.expressions.push_back(in_.variable());
      statement.expressions.push_back(in_.accept("=") ? in_.expression() : Expression());
      if (!in_.is_at(")")) in_.expect(",");
    }
    const int reads = in_.extra_argument_reads();
    add_closed_block(statement, "endmacro");
    statement.takes_more = in_.extra_argument_reads() > reads;
  }

  void read_with(Statement& statement) {
    statement.kind = Is::with;
    while (in_.peek().kind != Token::Kind::close) {
      if (!statement.expressions.empty()) in_.expect(",");
      statement.expressions.push_back(in_.variable());
      in_.expect("=");
      statement.expressions.push_back(in_.expression());
    }
    add_block(statement, {"endwith"});
  }

  ExpressionParser in_;
  Program& program_;
  int loops_ = 0;
};

}  // namespace

Program parse_program(std::string_view source) {
  Program program;
  program.body = StatementParser(source, program).parse();
  return program;
}

}  // namespace bevatron::jinja
