#include "text/jinja/evaluator.h"

#include <algorithm>
#include <deque>
#include <span>

#include "base/numeric.h"
#include "text/jinja/builtins.h"
#include "text/jinja/lexer.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace bellows::jinja {
namespace {

// Work is counted in bytes read or made, so the limit bounds memory as well as time.
constexpr size_t kMaxWork = 2 * kGiB;
constexpr size_t kStepWork = 128;
constexpr int kMaxDepth = 500;

struct Scope {
  Variables variables;
  std::shared_ptr<Scope> outer;
};
using ScopePointer = std::shared_ptr<Scope>;

ScopePointer scope_within(const ScopePointer& outer) { return std::make_shared<Scope>(Variables(), outer); }

enum class Flow : uint8_t { Normal, Break, Continue };

Value loop_variable(const Items& items, int64_t index) {
  const int64_t size = std::ssize(items);
  Entries entries;
  const auto add = [&](std::string_view key, Value value) {
    entries.emplace_back(Value::string(key), std::move(value));
  };
  add("index0", Value::integer(index));
  add("index", Value::integer(index + 1));
  add("first", Value::boolean(index == 0));
  add("last", Value::boolean(index + 1 == size));
  add("length", Value::integer(size));
  add("revindex0", Value::integer(size - index - 1));
  add("revindex", Value::integer(size - index));
  if (index > 0) add("previtem", items[index - 1]);
  if (index + 1 < size) add("nextitem", items[index + 1]);
  return Value::dict(std::move(entries));
}

class Evaluator {
 public:
  MarkedText render(const Block& body, const ScopePointer& scope) {
    MarkedText out;
    execute(body, scope, out);
    return out;
  }

  /// The line of the statement that runs, or that failed.
  [[nodiscard]] int line() const { return line_; }

 private:
  /// One level of recursion, and one step of work.
  class Step {
   public:
    explicit Step(Evaluator& evaluator) : depth_(evaluator.depth_) {
      evaluator.charge(kStepWork);
      require(++depth_ <= kMaxDepth, "it recurses too deeply");
    }
    ~Step() { --depth_; }
    Step(const Step&) = delete;
    Step& operator=(const Step&) = delete;

   private:
    int& depth_;
  };

  void charge(size_t work) {
    work_ += work;
    require(work_ <= kMaxWork, "it takes too much work; if the chat is very long, shorten it");
  }

  Value charged(Value result) {
    charge(result.shallow_weight());
    return result;
  }

  Flow execute(const Block& block, const ScopePointer& scope, MarkedText& out) {
    for (const Statement& statement : block) {
      if (const Flow flow = execute(statement, scope, out); flow != Flow::Normal) return flow;
    }
    return Flow::Normal;
  }

  Flow execute(const Statement& statement, const ScopePointer& scope, MarkedText& out) {
    using enum Statement::Kind;
    const Step step(*this);
    line_ = statement.line;
    switch (statement.kind) {
      case Output:
        print(evaluate(statement.value, scope), out);
        break;
      case If:
        return execute(evaluate(statement.value, scope).is_true() ? statement.body : statement.otherwise,
                       scope, out);
      case For:
        return execute_loop(statement, scope, out);
      case Set:
        assign(statement.target, evaluate(statement.value, scope), scope);
        break;
      case Capture:
        assign(statement.target, Value::string(render(statement.body, scope_within(scope))), scope);
        break;
      case Macro:
        assign(statement.target, define_macro(statement, scope), scope);
        break;
      case Group:
        return execute(statement.body, scope_within(scope), out);
      case Break:
        return Flow::Break;
      case Continue:
        return Flow::Continue;
    }
    return Flow::Normal;
  }

  void print(const Value& value, MarkedText& out) {
    charge(value.weight());
    out.append(to_text(value));
    check_size(out.size());
  }

  Flow execute_loop(const Statement& loop, const ScopePointer& scope, MarkedText& out) {
    constexpr size_t kIterationWork = 16 * kStepWork;
    const auto scope_with = [&](const Value& item) {
      ScopePointer inner = scope_within(scope);
      assign(loop.target, item, inner);
      return inner;
    };
    Items items = iterate(evaluate(loop.value, scope));
    std::erase_if(items,
                  [&](const Value& item) { return !evaluate(loop.condition, scope_with(item)).is_true(); });
    if (items.empty()) return execute(loop.otherwise, scope_within(scope), out);
    for (int64_t i = 0; i < std::ssize(items); ++i) {
      charge(kIterationWork);
      const ScopePointer inner = scope_with(items[i]);
      inner->variables["loop"] = loop_variable(items, i);
      if (execute(loop.body, inner, out) == Flow::Break) break;
    }
    return Flow::Normal;
  }

  void assign(const Expression& target, const Value& value, const ScopePointer& scope) {
    if (target.kind == Expression::Kind::Variable) {
      scope->variables[target.name] = value;
    } else if (target.kind == Expression::Kind::Item &&
               target.operands[1].kind == Expression::Kind::Constant) {
      set_entry(evaluate(target.operands[0], scope).as_members(), target.operands[1].value, value);
    } else {
      require(target.kind == Expression::Kind::Tuple, "only a name or a namespace's member can be set");
      const Items items = iterate(value);
      require(items.size() == target.operands.size(), "{} values cannot be unpacked into {} names",
              items.size(), target.operands.size());
      for (size_t i = 0; i < items.size(); ++i) assign(target.operands[i], items[i], scope);
    }
  }

  Value define_macro(const Statement& macro, const ScopePointer& scope) {
    // The scope holds the macro, so the macro must not hold the scope.
    return Value::function([this, &macro, home = std::weak_ptr(scope)](const Arguments& arguments) {
      require(!home.expired(), "the macro {} is called after its scope has ended", macro.target.name);
      return call_macro(macro, scope_within(home.lock()), arguments);
    });
  }

  Value call_macro(const Statement& macro, const ScopePointer& scope, const Arguments& arguments) {
    const auto& parameters = macro.value.operands;
    require(arguments.positional.size() <= parameters.size(), "the macro {} is given too many arguments",
            macro.target.name);
    for (const auto& [name, value] : arguments.named) {
      require(std::ranges::count(parameters, name, &Expression::name) > 0, "the macro {} has no parameter {}",
              macro.target.name, name);
    }
    for (size_t i = 0; i < parameters.size(); ++i) {
      const Expression& parameter = parameters[i];
      const bool has_default = parameter.kind == Expression::Kind::Named;
      scope->variables[parameter.name] =
          arguments.get(i, parameter.name, has_default ? evaluate(parameter, scope) : Value());
    }
    const int caller_line = line_;
    Value result = Value::string(render(macro.body, scope));
    line_ = caller_line;
    return result;
  }

  Value evaluate(const Expression& expression, const ScopePointer& scope) {
    using enum Expression::Kind;
    const Step step(*this);
    const auto operand = [&](size_t index) { return evaluate(expression.operands[index], scope); };
    switch (expression.kind) {
      case Constant:
        return expression.value;
      case Variable:
        return look_up(expression.name, scope.get());
      case Named:
        return operand(0);
      case Not:
        return Value::boolean(!operand(0).is_true());
      case And:
      case Or: {
        Value left = operand(0);
        return left.is_true() == (expression.kind == Or) ? left : operand(1);
      }
      case Conditional:
        return operand(operand(1).is_true() ? 0 : 2);
      case Comparison:
        return Value::boolean(compare_chain(expression, scope));
      case Call:
        return charged(call(expression, scope));
      case Filter:
      case Test: {
        const Value subject = operand(0);
        return apply(expression, subject, arguments_of(expression, scope));
      }
      default: {
        Items values;
        for (const Expression& each : expression.operands) values.push_back(evaluate(each, scope));
        return combine(expression, std::move(values));
      }
    }
  }

  /// For the expressions that need nothing but the values of their operands.
  Value combine(const Expression& expression, Items values) {
    using enum Expression::Kind;
    switch (expression.kind) {
      case List:
        return Value::list(std::move(values));
      case Tuple:
        return Value::tuple(std::move(values));
      case Dict:
        return dict_of_alternating(values);
      case Negate:
        return negate(values[0]);
      case Item:
        if (!values[0].is_sequence()) charge(values[0].shallow_weight());
        return get_item(values[0], values[1]);
      case Slice:
        if (!values[0].is_sequence()) charge(values[0].shallow_weight());
        return charged(get_slice(values[0], values[1], values[2], values[3]));
      default:
        return charged(compute(expression.name, values[0], values[1]));
    }
  }

  Value look_up(std::string_view name, const Scope* scope) {
    for (; scope != nullptr; scope = scope->outer.get()) {
      if (const auto found = scope->variables.find(name); found != scope->variables.end())
        return found->second;
    }
    if (name != "namespace") return global_function(name);
    return Value::function([this](const Arguments& arguments) {
      namespaces_.push_back(entries_of(arguments));
      charge(namespaces_.back().size() * kStepWork);
      return Value::name_space(namespaces_.back());
    });
  }

  bool compare_chain(const Expression& chain, const ScopePointer& scope) {
    Value left = evaluate(chain.operands.front(), scope);
    for (const Expression& link : std::span(chain.operands).subspan(1)) {
      Value right = evaluate(link, scope);
      const bool searches = link.name.ends_with("in");
      charge(right.is(Value::Kind::Dict) && searches ? right.shallow_weight()
             : searches                              ? right.weight()
                                                     : std::min(left.weight(), right.weight()));
      if (!compare(link.name, left, right)) return false;
      left = std::move(right);
    }
    return true;
  }

  /// Those of a call, filter or test, whose first operand is something else.
  Arguments arguments_of(const Expression& expression, const ScopePointer& scope) {
    Arguments arguments;
    for (const Expression& argument : std::span(expression.operands).subspan(1)) {
      if (argument.kind == Expression::Kind::Named) {
        arguments.named.emplace_back(argument.name, evaluate(argument, scope));
      } else {
        arguments.positional.push_back(evaluate(argument, scope));
      }
    }
    return arguments;
  }

  Value apply(const Expression& expression, const Value& subject, const Arguments& arguments) {
    if (expression.kind == Expression::Kind::Test) {
      for (const Value& other : arguments.positional) charge(other.weight());
      return Value::boolean(apply_test(expression.name, subject, arguments));
    }
    // Templates ask for the number of messages once per message.
    if (expression.name != "length" || !subject.is_sequence()) charge(subject.shallow_weight());
    return charged(apply_filter(expression.name, subject, arguments));
  }

  Value call(const Expression& expression, const ScopePointer& scope) {
    const Expression& callee = expression.operands.front();
    if (callee.kind != Expression::Kind::Item) {
      const Value function = evaluate(callee, scope);
      require(function.is_defined(), "the function {:?} is not defined", callee.name);
      return function.as_function()(arguments_of(expression, scope));
    }
    const Value self = evaluate(callee.operands[0], scope);
    const Value name = evaluate(callee.operands[1], scope);
    const Arguments arguments = arguments_of(expression, scope);
    charge(self.shallow_weight());
    if (auto result = call_method(name.as_string(), self, arguments)) return std::move(*result);
    const Value member = get_item(self, name);
    require(member.is_defined(), "{} has no method {:?}", self.type_name(), name.as_string());
    return member.as_function()(arguments);
  }

  std::deque<Entries> namespaces_;
  size_t work_ = 0;
  int depth_ = 0;
  int line_ = 1;
};

}  // namespace

MarkedText run(const Program& program, const Variables& variables) {
  Evaluator evaluator;
  try {
    return evaluator.render(program.body, std::make_shared<Scope>(variables, nullptr));
  } catch (const TemplateError&) {
    throw;
  } catch (const Error& error) {
    fail_at(evaluator.line(), error.what());
  }
}

}  // namespace bellows::jinja
