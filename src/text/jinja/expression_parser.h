#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace bellows::jinja {

/// Reads lexemes in order, and expressions from them by recursive descent. Throws TemplateError.
class ExpressionParser {
 public:
  /// Counts one level of recursion while it lives.
  class Nesting {
   public:
    explicit Nesting(ExpressionParser& parser);
    ~Nesting() { --depth_; }
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;

   private:
    int& depth_;
  };

  explicit ExpressionParser(std::string_view source) : lexemes_(lex(source)) {}

  [[nodiscard]] const Lexeme& peek(size_t ahead = 0) const;
  /// Whether that lexeme is the name or symbol `text`.
  [[nodiscard]] bool sees(std::string_view text, size_t ahead = 0) const;
  bool accept(std::string_view text);
  bool accept(Lexeme::Kind kind);
  void expect(std::string_view text);
  std::string expect(Lexeme::Kind kind, std::string_view wanted);
  [[noreturn]] void fail_expecting(std::string_view wanted) const;

  Expression expression();
  /// An expression, or several with commas between them.
  Expression expression_or_tuple();
  /// An expression that is not a conditional one.
  Expression disjunction();
  /// A variable, a namespace's member, or several of those with commas between them.
  Expression target();
  /// What stands in the parentheses of a call, as a Tuple.
  Expression arguments();

 private:
  using Level = Expression (ExpressionParser::*)();

  Expression conjunction();
  Expression negation();
  Expression comparison();
  Expression sum();
  Expression concatenation();
  Expression product();
  Expression power();
  Expression filtered();
  Expression unary();
  Expression postfix();
  Expression primary();
  Expression collection(Expression::Kind kind, std::string_view close);
  Expression subscript(Expression object);
  Expression test(Expression subject);
  Expression chain(Expression::Kind kind, std::initializer_list<std::string_view> operators, Level operand);
  Expression tuple_from(Expression first, Level item);
  Expression apply(Expression::Kind kind, std::string name, Expression subject, Expression arguments);
  std::string comparison_operator();

  template <typename... Operands>
  Expression make(Expression::Kind kind, std::string name, Operands... operands);
  void adopt(Expression& parent, Expression operand) const;

  std::vector<Lexeme> lexemes_;
  size_t next_ = 0;
  int depth_ = 0;
};

}  // namespace bellows::jinja
