// Runs a parsed template.

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "data/jinja/expression_parser.h"
#include "data/jinja/loop.h"
#include "data/jinja/printing.h"

namespace bevatron::jinja {
namespace {

/// Of blocks and expressions, through all macros that are running.
constexpr int kMaxRunDepth = 600;

/// The variables of the template, a macro's call, or one pass of a loop.
struct Scope {
  std::shared_ptr<Scope> outer;
  std::vector<std::pair<Symbol, Value>> variables;
};
using ScopePointer = std::shared_ptr<Scope>;

ScopePointer scope_within(const ScopePointer& outer) {
  return std::make_shared<Scope>(Scope{outer});
}

class Interpreter {
 public:
  Interpreter(const Program& program, const Entries& variables, Run& run)
      : run_(run), given_(program.symbols.size()) {
    run.spend(given_.size());
    for (const auto& [name, value] : variables) {
      const auto known = program.symbols.find(name.as_text()->bytes);
      if (known != program.symbols.end()) given_[known->second] = value;
    }
  }

  Text render(const Block& body) {
    try {
      return capture(body, nullptr);
    } catch (const Refusal& error) {
      fail<Refusal>("line {}: {}", line_, error.what());
    } catch (const Error& error) {
      fail("line {}: {}", line_, error.what());
    }
  }

 private:
  using Of = Expression::Kind;
  using Is = Statement::Kind;
  enum class Flow { onward, leave_loop, next_item };

  class Macro final : public Object {
   public:
    Macro(Interpreter& interpreter, const Statement& definition, ScopePointer scope)
        : interpreter_(interpreter), definition_(definition), scope_(std::move(scope)) {}

    bool is_callable() const override { return true; }
    Value call(Run& /*run*/, Arguments&& arguments) override {
      return interpreter_.call_macro(definition_, scope_, std::move(arguments));
    }

   private:
    Interpreter& interpreter_;
    const Statement& definition_;
    ScopePointer scope_;
  };

  Value* find(Scope& scope, Symbol symbol) {
    run_.spend(scope.variables.size() / 16);
    for (auto& [name, value] : scope.variables) {
      if (name == symbol) return &value;
    }
    return nullptr;
  }

  Value look_up(const Expression& name, const ScopePointer& scope) {
    for (Scope* level = scope.get(); level != nullptr; level = level->outer.get()) {
      if (const Value* value = find(*level, name.symbol)) return *value;
    }
    std::optional<Value>& value = given_[name.symbol];
    if (!value) {
      const Builtin* function = find_function(name.text.bytes);
      value = function != nullptr ? bound(run_, *function) : Value(Undefined{name.text.bytes});
    }
    return *value;
  }

  void assign(const Expression& target, Value value, const ScopePointer& scope) {
    run_.spend(2);
    if (target.kind == Of::tuple) {
      std::vector<Value> items = items_of(run_, value);
      if (items.size() != target.parts.size()) {
        fail("{} values cannot be given to {} names", items.size(), target.parts.size());
      }
      for (size_t at = 0; at < items.size(); ++at)
        assign(target.parts[at], std::move(items[at]), scope);
    } else if (target.kind == Of::attribute) {
      Object* owner = look_up(target.parts[0], scope).as_object();
      if (owner == nullptr) fail("only a namespace's attributes can be set");
      owner->assign(run_, Value::borrow(target.text), std::move(value));
    } else if (Value* known = find(*scope, target.symbol)) {
      *known = std::move(value);
    } else {
      scope->variables.emplace_back(target.symbol, std::move(value));
    }
  }

  /// Those of a call or filter, whose first part is no argument.
  Arguments arguments_of(const Expression& call, const ScopePointer& scope) {
    Arguments arguments;
    for (const Expression& part : std::span(call.parts).subspan(1)) {
      if (part.kind != Of::named && part.kind != Of::spread) {
        arguments.listed.push_back(evaluate(part, scope));
        continue;
      }
      Value value = evaluate(part.parts[0], scope);
      if (part.kind == Of::named) {
        set_entry(run_, arguments.named, Value::borrow(part.text), std::move(value));
        continue;
      }
      for (const Value& item : items_of(run_, value)) {
        part.text.bytes == "*" ? arguments.listed.push_back(item)
                               : set_entry(run_, arguments.named, item, item_of(run_, value, item));
      }
    }
    return arguments;
  }

  Value collect(const Expression& collection, const ScopePointer& scope) {
    run_.spend(3 + collection.parts.size());
    std::vector<Value> items;
    items.reserve(collection.parts.size());
    for (const Expression& part : collection.parts) items.push_back(evaluate(part, scope));
    if (collection.kind != Of::dict) {
      return Value::list(std::move(items),
                         collection.kind == Of::list ? ListKind::list : ListKind::tuple);
    }
    Entries entries;
    for (size_t at = 0; at < items.size(); at += 2)
      set_entry(run_, entries, items[at], items[at + 1]);
    return Value::dict(std::move(entries));
  }

  Value chain(const Expression& expression, const ScopePointer& scope) {
    Value left = evaluate(expression.parts[0], scope);
    for (size_t at = 1; at < expression.parts.size(); ++at) {
      if (expression.kind == Of::all || expression.kind == Of::any) {
        if (left.is_true() == (expression.kind == Of::any)) break;
        left = evaluate(expression.parts[at], scope);
        continue;
      }
      Value right = evaluate(expression.parts[at], scope);
      Value result = operate(run_, expression.operators[at - 1], left, right);
      const bool compares = expression.kind == Of::comparisons;
      if (compares && (!result.is_true() || at + 1 == expression.parts.size())) return result;
      left = std::move(compares ? right : result);
    }
    return left;
  }

  /// Gives an undefined value the name under which it was sought.
  static Value named(Value value, const Text& name) {
    return value.is_undefined() ? Value(Undefined{name.bytes}) : std::move(value);
  }

  Value evaluate(const Expression& expression, const ScopePointer& scope) {
    const Level level(depth_, kMaxRunDepth);
    run_.spend(1);
    const auto part = [&](size_t at) { return evaluate(expression.parts[at], scope); };
    switch (expression.kind) {
      case Of::constant: return expression.constant;
      case Of::string: return Value::borrow(expression.text);
      case Of::variable: return look_up(expression, scope);
      case Of::list:
      case Of::tuple:
      case Of::dict: return collect(expression, scope);
      case Of::attribute:
        return named(attribute_of(run_, part(0), expression.text.bytes), expression.text);
      case Of::item: {
        const Value owner = part(0);
        return named(item_of(run_, owner, part(1)), expression.parts[1].text);
      }
      case Of::slice: {
        const std::array parts{part(0), part(1), part(2), part(3)};
        return slice_of(run_, parts[0], parts[1], parts[2], parts[3]);
      }
      case Of::call: {
        const Value function = part(0);
        if (function.as_object() == nullptr) fail("cannot call {}", function.described());
        return function.as_object()->call(run_, arguments_of(expression, scope));
      }
      case Of::filter: {
        const Value subject = part(0);
        return apply_filter(run_, expression.builtin, expression.text.bytes, subject,
                            arguments_of(expression, scope));
      }
      case Of::negation: return !part(0).is_true();
      case Of::choice: return part(part(0).is_true() ? 1 : 2);
      case Of::captured: return std::exchange(captured_, {});
      default: return chain(expression, scope);
    }
  }

  Value call_macro(const Statement& macro, const ScopePointer& outer, Arguments arguments) {
    const ScopePointer scope = scope_within(outer);
    const size_t count = macro.expressions.size() / 2;
    for (size_t at = 0; at < count; ++at) {
      const Expression& name = macro.expressions[1 + 2 * at];
      const bool is_listed = at < arguments.listed.size();
      const Value* given =
          is_listed ? &arguments.listed[at]
                    : find_entry(run_, arguments.named, std::string_view(name.text.bytes));
      assign(name, given != nullptr ? *given : evaluate(macro.expressions[2 + 2 * at], scope),
             scope);
      if (given == nullptr || is_listed) continue;
      arguments.named.erase(std::ranges::find(arguments.named, given, [](auto& entry) {
        return static_cast<const Value*>(&entry.second);
      }));
    }
    std::vector<Value>& listed = arguments.listed;
    listed.erase(listed.begin(), listed.begin() + std::min(count, listed.size()));
    if (macro.takes_more) {
      scope->variables.emplace_back(Program::kVarargs,
                                    Value::list(std::move(listed), ListKind::tuple));
      scope->variables.emplace_back(Program::kKwargs, Value::dict(std::move(arguments.named)));
    } else if (!listed.empty() || !arguments.named.empty()) {
      fail("the macro {} is given too many arguments", excerpt(macro.expressions[0].text.bytes));
    }
    const int line = line_;
    Text text = capture(macro.blocks[0], scope);
    line_ = line;
    return text;
  }

  /// What a block writes, in a scope of its own.
  Text capture(const Block& block, const ScopePointer& outer) {
    run_.spend(8);
    Text text;
    execute(block, scope_within(outer), text);
    return text;
  }

  Flow run_loop(const Statement& statement, const ScopePointer& outer, Text& out) {
    const std::vector<Expression>& parts = statement.expressions;
    Loop::Condition condition;
    if (parts.size() > 2) {
      condition = [&](const Value& item) {
        const ScopePointer scope = scope_within(outer);
        assign(parts[0], item, scope);
        return evaluate(parts[2], scope).is_true();
      };
    }
    Loop& loop = run_.make<Loop>(items_of(run_, evaluate(parts[1], outer)), std::move(condition));
    const ScopePointer scope = scope_within(outer);
    bool has_finished_a_pass = false;
    while (std::optional<Value> item = loop.advance()) {
      scope->variables.clear();
      scope->variables.emplace_back(Program::kLoop, loop);
      assign(parts[0], *std::move(item), scope);
      const Flow flow = execute(statement.blocks[0], scope, out);
      if (flow == Flow::leave_loop) break;
      has_finished_a_pass = has_finished_a_pass || flow == Flow::onward;
    }
    loop.finish();
    if (has_finished_a_pass || statement.blocks.size() == 1) return Flow::onward;
    return execute(statement.blocks[1], scope_within(outer), out);
  }

  Flow execute(const Block& block, const ScopePointer& scope, Text& out) {
    const Level level(depth_, kMaxRunDepth);
    for (const Statement& statement : block) {
      line_ = statement.line;
      if (const Flow flow = execute(statement, scope, out); flow != Flow::onward) return flow;
    }
    return Flow::onward;
  }

  Flow execute(const Statement& statement, const ScopePointer& scope, Text& out) {
    const std::vector<Expression>& parts = statement.expressions;
    switch (statement.kind) {
      case Is::print: print(run_, evaluate(parts[0], scope), out); break;
      case Is::branches:
        for (size_t at = 0; at < statement.blocks.size(); ++at) {
          if (at == parts.size() || evaluate(parts[at], scope).is_true()) {
            return execute(statement.blocks[at], scope, out);
          }
        }
        break;
      case Is::loop: return run_loop(statement, scope, out);
      case Is::capture: captured_ = capture(statement.blocks[0], scope); [[fallthrough]];
      case Is::assignment:
        parts.size() > 1 ? assign(parts[1], evaluate(parts[0], scope), scope)
                         : print(run_, evaluate(parts[0], scope), out);
        break;
      case Is::macro: assign(parts[0], run_.make<Macro>(*this, statement, scope), scope); break;
      case Is::with: {
        const ScopePointer inner = scope_within(scope);
        for (size_t at = 0; at < parts.size(); at += 2) {
          assign(parts[at], evaluate(parts[at + 1], scope), inner);
        }
        run_.spend(4);
        return execute(statement.blocks[0], inner, out);
      }
      case Is::generation: {
        Text text = capture(statement.blocks[0], scope);
        text.marks.push_back({0, text.bytes.size(), kGenerated});
        run_.append(out, text);
        break;
      }
      case Is::leave_loop: return Flow::leave_loop;
      case Is::next_item: return Flow::next_item;
    }
    return Flow::onward;
  }

  Run& run_;
  std::vector<std::optional<Value>> given_;  ///< By symbol.
  Value captured_;
  int depth_ = 0;
  int line_ = 1;
};

}  // namespace

Text run_program(const Program& program, const Entries& variables, Run& run) {
  return Interpreter(program, variables, run).render(program.body);
}

}  // namespace bevatron::jinja
