#include "text/jinja/expression_parser.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

namespace bellows::jinja {
namespace {

using Kind = Expression::Kind;

constexpr int kMaxDepth = 100;
constexpr int kMaxHeight = 200;

Expression constant(Value value) { return {.value = std::move(value)}; }

Value number(const Lexeme& lexeme) {
  const std::string& text = lexeme.text;
  if (lexeme.kind == Lexeme::Kind::Integer) {
    int64_t whole = 0;
    if (std::from_chars(text.data(), text.data() + text.size(), whole).ec == std::errc())
      return Value::integer(whole);
    return Value::big_integer(text.substr(text.find_first_not_of('0')));
  }
  double real = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), real).ec != std::errc()) {
    fail_at(lexeme.line, "a number is out of range");
  }
  return Value::real(real);
}

Expression named_value(std::string name) {
  if (name == "true" || name == "True") return constant(Value::boolean(true));
  if (name == "false" || name == "False") return constant(Value::boolean(false));
  if (name == "none" || name == "None") return constant(Value::none());
  return {.kind = Kind::Variable, .name = std::move(name)};
}

}  // namespace

ExpressionParser::Nesting::Nesting(ExpressionParser& parser) : depth_(parser.depth_) {
  if (++depth_ > kMaxDepth)
    fail_at(parser.peek().line, fmt::format("it nests deeper than {} levels", kMaxDepth));
}

const Lexeme& ExpressionParser::peek(size_t ahead) const {
  return lexemes_[std::min(next_ + ahead, lexemes_.size() - 1)];
}

bool ExpressionParser::sees(std::string_view text, size_t ahead) const {
  const Lexeme& lexeme = peek(ahead);
  return (lexeme.kind == Lexeme::Kind::Name || lexeme.kind == Lexeme::Kind::Symbol) && lexeme.text == text;
}

bool ExpressionParser::accept(std::string_view text) { return sees(text) && accept(peek().kind); }

bool ExpressionParser::accept(Lexeme::Kind kind) {
  if (peek().kind != kind) return false;
  ++next_;
  return true;
}

void ExpressionParser::expect(std::string_view text) {
  if (!accept(text)) fail_expecting(fmt::format("{:?}", text));
}

std::string ExpressionParser::expect(Lexeme::Kind kind, std::string_view wanted) {
  const Lexeme& lexeme = peek();
  if (!accept(kind)) fail_expecting(wanted);
  return lexeme.text;
}

void ExpressionParser::fail_expecting(std::string_view wanted) const {
  const std::string found = peek().kind == Lexeme::Kind::End ? "the end" : fmt::format("{:?}", peek().text);
  fail_at(peek().line, fmt::format("expected {} but found {}", wanted, found));
}

void ExpressionParser::adopt(Expression& parent, Expression operand) const {
  parent.height = std::max(parent.height, operand.height + 1);
  if (parent.height > kMaxHeight) fail_at(peek().line, "an expression is too long");
  parent.operands.push_back(std::move(operand));
}

template <typename... Operands>
Expression ExpressionParser::make(Kind kind, std::string name, Operands... operands) {
  Expression result{.kind = kind, .name = std::move(name)};
  (adopt(result, std::move(operands)), ...);
  return result;
}

Expression ExpressionParser::apply(Kind kind, std::string name, Expression subject, Expression arguments) {
  Expression result = make(kind, std::move(name), std::move(subject));
  for (Expression& argument : arguments.operands) adopt(result, std::move(argument));
  return result;
}

Expression ExpressionParser::chain(Kind kind, std::initializer_list<std::string_view> operators,
                                   Level operand) {
  Expression left = (this->*operand)();
  while (std::ranges::any_of(operators, [&](std::string_view op) { return sees(op); })) {
    std::string op = lexemes_[next_++].text;
    left = make(kind, std::move(op), std::move(left), (this->*operand)());
  }
  return left;
}

Expression ExpressionParser::tuple_from(Expression first, Level item) {
  if (!sees(",")) return first;
  Expression tuple = make(Kind::Tuple, "", std::move(first));
  while (accept(",") && !sees(")") && peek().kind != Lexeme::Kind::TagClose) adopt(tuple, (this->*item)());
  return tuple;
}

Expression ExpressionParser::expression_or_tuple() {
  return tuple_from(expression(), &ExpressionParser::expression);
}

Expression ExpressionParser::target() { return tuple_from(postfix(), &ExpressionParser::postfix); }

Expression ExpressionParser::expression() {
  const Nesting nesting(*this);
  Expression result = disjunction();
  while (accept("if")) {
    Expression condition = disjunction();
    Expression otherwise = accept("else") ? expression() : Expression();
    result = make(Kind::Conditional, "", std::move(result), std::move(condition), std::move(otherwise));
  }
  return result;
}

Expression ExpressionParser::disjunction() { return chain(Kind::Or, {"or"}, &ExpressionParser::conjunction); }

Expression ExpressionParser::conjunction() { return chain(Kind::And, {"and"}, &ExpressionParser::negation); }

Expression ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  const Nesting nesting(*this);
  return make(Kind::Not, "", negation());
}

std::string ExpressionParser::comparison_operator() {
  for (const char* op : {"==", "!=", "<", "<=", ">", ">=", "in"}) {
    if (accept(op)) return op;
  }
  return sees("in", 1) && accept("not") && accept("in") ? "not in" : "";
}

Expression ExpressionParser::comparison() {
  Expression first = sum();
  std::string op = comparison_operator();
  if (op.empty()) return first;
  Expression result = make(Kind::Comparison, "", std::move(first));
  for (; !op.empty(); op = comparison_operator()) adopt(result, make(Kind::Named, op, sum()));
  return result;
}

Expression ExpressionParser::sum() {
  return chain(Kind::Arithmetic, {"+", "-"}, &ExpressionParser::concatenation);
}

Expression ExpressionParser::concatenation() {
  return chain(Kind::Arithmetic, {"~"}, &ExpressionParser::product);
}

Expression ExpressionParser::product() {
  return chain(Kind::Arithmetic, {"*", "/", "//", "%"}, &ExpressionParser::power);
}

Expression ExpressionParser::power() { return chain(Kind::Arithmetic, {"**"}, &ExpressionParser::filtered); }

Expression ExpressionParser::filtered() {
  Expression result = unary();
  while (sees("|") || sees("is")) {
    if (accept("|")) {
      std::string name = expect(Lexeme::Kind::Name, "a filter's name");
      result =
          apply(Kind::Filter, std::move(name), std::move(result), sees("(") ? arguments() : Expression());
    } else {
      result = test(std::move(result));
    }
  }
  return result;
}

Expression ExpressionParser::test(Expression subject) {
  expect("is");
  const bool is_negated = accept("not");
  std::string name = expect(Lexeme::Kind::Name, "a test's name");
  // One argument may follow without parentheses: `n is divisibleby 3`.
  const bool ends_here =
      peek().kind == Lexeme::Kind::Symbol
          ? !sees("[") && !sees("{")
          : peek().kind == Lexeme::Kind::TagClose || sees("else") || sees("and") || sees("or") || sees("if");
  Expression given = sees("(") ? arguments() : ends_here ? Expression() : make(Kind::Tuple, "", postfix());
  Expression result = apply(Kind::Test, std::move(name), std::move(subject), std::move(given));
  if (is_negated) return make(Kind::Not, "", std::move(result));
  return result;
}

Expression ExpressionParser::unary() {
  if (!sees("-") && !sees("+")) return postfix();
  const Nesting nesting(*this);
  return lexemes_[next_++].text == "-" ? make(Kind::Negate, "", unary()) : unary();
}

Expression ExpressionParser::postfix() {
  Expression result = primary();
  while (true) {
    if (accept(".")) {
      const Lexeme& key = peek();
      const bool is_index = accept(Lexeme::Kind::Integer);
      result = make(Kind::Item, "", std::move(result),
                    constant(is_index ? number(key) : Value::string(expect(Lexeme::Kind::Name, "a name"))));
    } else if (accept("[")) {
      result = subscript(std::move(result));
      expect("]");
    } else if (sees("(")) {
      result = apply(Kind::Call, "", std::move(result), arguments());
    } else {
      return result;
    }
  }
}

Expression ExpressionParser::subscript(Expression object) {
  const auto bound = [&] { return sees(":") || sees("]") ? Expression() : expression(); };
  Expression start = sees(":") ? Expression() : expression();
  if (!accept(":")) return make(Kind::Item, "", std::move(object), std::move(start));
  Expression stop = bound();
  Expression step = accept(":") ? bound() : Expression();
  return make(Kind::Slice, "", std::move(object), std::move(start), std::move(stop), std::move(step));
}

Expression ExpressionParser::arguments() {
  expect("(");
  return collection(Kind::Tuple, ")");
}

Expression ExpressionParser::collection(Kind kind, std::string_view close) {
  Expression result{.kind = kind};
  while (!sees(close)) {
    if (kind == Kind::Tuple && sees("=", 1)) {
      std::string name = expect(Lexeme::Kind::Name, "an argument's name");
      expect("=");
      adopt(result, make(Kind::Named, std::move(name), expression()));
    } else {
      adopt(result, expression());
    }
    if (kind == Kind::Dict) {
      expect(":");
      adopt(result, expression());
    }
    if (!accept(",")) break;
  }
  expect(close);
  return result;
}

Expression ExpressionParser::primary() {
  const Lexeme& lexeme = peek();
  if (accept(Lexeme::Kind::Name)) return named_value(lexeme.text);
  if (accept(Lexeme::Kind::Integer) || accept(Lexeme::Kind::Float)) return constant(number(lexeme));
  if (lexeme.kind == Lexeme::Kind::String) {
    std::string text;
    while (peek().kind == Lexeme::Kind::String) text += lexemes_[next_++].text;
    return constant(Value::string(text));
  }
  if (accept("[")) return collection(Kind::List, "]");
  if (accept("{")) return collection(Kind::Dict, "}");
  if (!accept("(")) fail_expecting("a value");
  Expression inner = sees(")") ? Expression{.kind = Kind::Tuple} : expression_or_tuple();
  expect(")");
  return inner;
}

}  // namespace bellows::jinja
