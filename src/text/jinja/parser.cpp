#include "text/jinja/parser.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"
#include "text/jinja/expression_parser.h"
#include "text/jinja/operators.h"

namespace bellows::jinja {
namespace {

using Kind = Statement::Kind;

class StatementParser {
 public:
  explicit StatementParser(std::string_view source) : in_(source) {}

  /// Reads up to the name of a tag that is one of `ends`; with none, to the end of the source.
  Block block(std::initializer_list<std::string_view> ends) {
    const ExpressionParser::Nesting nesting(in_);
    Block statements;
    while (in_.peek().kind != Lexeme::Kind::End) {
      const Lexeme& first = in_.peek();
      Statement statement{.kind = Kind::Output, .line = first.line};
      if (in_.accept(Lexeme::Kind::Text)) {
        statement.value.value = Value::string(first.text);
      } else if (in_.accept(Lexeme::Kind::OutputOpen)) {
        statement.value = in_.expression_or_tuple();
        close_tag();
      } else {
        in_.expect(Lexeme::Kind::BlockOpen, "a tag");
        if (std::ranges::any_of(ends, [&](std::string_view end) { return in_.sees(end); })) return statements;
        read_tag(statement);
      }
      statements.push_back(std::move(statement));
    }
    if (ends.size() > 0) in_.fail_expecting(fmt::format("{{% {} %}}", *ends.begin()));
    return statements;
  }

 private:
  void close_tag() { in_.expect(Lexeme::Kind::TagClose, "the end of the tag"); }

  Block body_until(std::string_view end) {
    close_tag();
    Block body = block({end});
    in_.expect(end);
    return body;
  }

  void read_tag(Statement& statement) {
    const std::string name = in_.expect(Lexeme::Kind::Name, "a tag's name");
    if (name == "if") {
      read_if(statement);
    } else if (name == "for") {
      read_for(statement);
    } else if (name == "set") {
      read_set(statement);
    } else if (name == "macro") {
      read_macro(statement);
    } else if (name == "generation") {  // transformers' mark on the assistant's text, for training
      statement.kind = Kind::Group;
      statement.body = body_until("endgeneration");
    } else if ((name == "break" || name == "continue") && is_in_loop_) {
      statement.kind = name == "break" ? Kind::Break : Kind::Continue;
    } else {
      fail_at(statement.line, fmt::format("the tag {:?} is out of place or not supported", name));
    }
    close_tag();
  }

  void read_if(Statement& statement) {
    statement.kind = Kind::If;
    statement.value = in_.expression();
    close_tag();
    statement.body = block({"endif", "elif", "else"});
    if (in_.accept("elif")) {
      const ExpressionParser::Nesting nesting(in_);
      statement.otherwise.push_back({.kind = Kind::If, .line = in_.peek().line});
      read_if(statement.otherwise.back());
    } else {
      read_else(statement, "endif");
    }
  }

  void read_else(Statement& statement, std::string_view end) {
    if (in_.accept("else")) {
      statement.otherwise = body_until(end);
    } else {
      in_.expect(end);
    }
  }

  void read_for(Statement& statement) {
    statement.kind = Kind::For;
    statement.target = in_.target();
    in_.expect("in");
    statement.value = in_.disjunction();
    statement.condition = in_.accept("if") ? in_.expression() : Expression{.value = Value::boolean(true)};
    close_tag();
    const bool was_in_loop = std::exchange(is_in_loop_, true);
    statement.body = block({"endfor", "else"});
    is_in_loop_ = was_in_loop;
    read_else(statement, "endfor");
  }

  void read_set(Statement& statement) {
    statement.target = in_.target();
    if (in_.accept("=")) {
      statement.kind = Kind::Set;
      statement.value = in_.expression_or_tuple();
    } else {
      statement.kind = Kind::Capture;
      statement.body = closed_body_until("endset");
    }
  }

  void read_macro(Statement& statement) {
    statement.kind = Kind::Macro;
    statement.target = {.kind = Expression::Kind::Variable,
                        .name = in_.expect(Lexeme::Kind::Name, "a macro's name")};
    statement.value = in_.arguments();
    for (const Expression& parameter : statement.value.operands) {
      if (parameter.kind != Expression::Kind::Variable && parameter.kind != Expression::Kind::Named) {
        fail_at(statement.line, "a macro's parameters must be names");
      }
    }
    statement.body = closed_body_until("endmacro");
  }

  /// A body that break and continue cannot leave.
  Block closed_body_until(std::string_view end) {
    const bool was_in_loop = std::exchange(is_in_loop_, false);
    Block body = body_until(end);
    is_in_loop_ = was_in_loop;
    return body;
  }

  ExpressionParser in_;
  bool is_in_loop_ = false;
};

Value literal_value(const Expression& expression) {
  Items items;
  for (const Expression& operand : expression.operands) items.push_back(literal_value(operand));
  switch (expression.kind) {
    case Expression::Kind::Constant:
      return expression.value;
    case Expression::Kind::Negate:
      return negate(items.front());
    case Expression::Kind::List:
      return Value::list(std::move(items));
    case Expression::Kind::Tuple:
      return Value::tuple(std::move(items));
    case Expression::Kind::Dict:
      return dict_of_alternating(items);
    default:
      fail("not a literal");
  }
}

}  // namespace

Program parse(std::string_view source) { return {StatementParser(source).block({})}; }

std::optional<Value> parse_literal(std::string_view text) {
  try {
    const Program program = parse(fmt::format("{{{{ [{}] }}}}", text));
    if (program.body.size() != 1) return std::nullopt;
    const Value wrapped = literal_value(program.body.front().value);
    if (!wrapped.is(Value::Kind::List) || wrapped.as_items().size() != 1) return std::nullopt;
    return wrapped.as_items().front();
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace bellows::jinja
