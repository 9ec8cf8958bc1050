// What templates compute is compared with jinja2 in tests/python/test_text_oracles.py.

#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include <array>
#include <random>

#include "base/mapped_file.h"
#include "support/test_data.h"
#include "text/jinja/template.h"
#include "text/jinja/value.h"
#include "text_fixtures.h"

namespace bellows::jinja {
namespace {

Variables variables_of(const Json& object) {
  Variables variables;
  for (const auto& [name, value] : object.items()) variables[name] = Value::from_json(value);
  return variables;
}

MarkedText render(std::string_view source, std::string_view json = "{}") {
  return Template(source).render(variables_of(parse_json(json, "variables")));
}

std::string repeated(std::string_view text, int times) {
  std::string result;
  for (int i = 0; i < times; ++i) result += text;
  return result;
}

TEST(Jinja, RendersVolundrsTemplateCases) {
  const auto folder = test::reference_path("fixtures/volundr-chat");
  if (!folder) GTEST_SKIP() << "BELLOWS_REFERENCE_DIR has no fixtures/volundr-chat";
  const Template volundr(MappedFile(*folder / "chat_template.jinja").text());
  const Json cases = read_json_file(*folder / "template_cases.json").at("cases");
  ASSERT_FALSE(cases.empty());
  for (const Json& each : cases) {
    SCOPED_TRACE(each.at("name").get<std::string>());
    Variables variables = variables_of(each.value("kwargs", Json::object()));
    variables["messages"] = Value::from_json(each.at("messages"));
    variables["tools"] = Value::from_json(each.value("tools", Json()));
    variables["add_generation_prompt"] = Value::boolean(true);
    std::string text;
    EXPECT_EQ(test::error_of([&] { text = volundr.render(variables).text(); }), each.value("error", ""));
    EXPECT_EQ(text, each.value("expected", ""));
  }
}

TEST(Jinja, WritesNumbersAsTheRequestHadThem) {
  EXPECT_EQ(render("{{ x | tojson }}",
                   R"({"x": [5, 5.0, 1e-7, 1e20, 18446744073709551615, -123456789012345678901234567890]})")
                .text(),
            "[5, 5.0, 1e-07, 1e+20, 18446744073709551615, -123456789012345678901234567890]");
}

TEST(Jinja, QuotedTextStaysQuoted) {
  const auto bracketed = [](const std::string& source) {
    const MarkedText result = render(source, R"({"s": " ab,cd ", "d": {"k": "v"}})");
    std::string text;
    size_t done = 0;
    for (const auto [begin, end] : result.quoted()) {
      text += result.slice(done, begin).text() + "«" + result.slice(begin, end).text() + "»";
      done = end;
    }
    return text + result.text().substr(done);
  };
  for (const auto& [source, expected] : {
           std::array{"<{{ s | trim }}>", "<«ab,cd»>"},
           {"{{ ('<' + s ~ '>')[:4] }}", "<« ab»"},
           {"{{ ('<' + s)[::-1] }}", "« dc,ba »<"},
           {"{{ s.split(',') | join('-') }}", "« ab»-«cd »"},
           {"{{ ('x' + s).replace('b', 'y').upper() }}", "X« A»Y«,CD »"},
           {"{{ '<{}>'.format(s.strip() * 2) }}", "<«ab,cdab,cd»>"},
           {"{% macro m(x) %}<{{ x }}>{% endmacro %}{{ m(s) | indent(1, true) }}", " <« ab,cd »>"},
           {"{% set t %}<{{ s[1] }}{% endset %}{{ t | string }}", "<«a»"},
           {"{% for k, v in d | items %}{{ k }}={{ v }}{% endfor %}", "«k»=«v»"},
           {"{{ d }}", "{«'k'»: «'v'»}"},
           {"{{ d | tojson }}", R"({«"k": "v"»})"},
       }) {
    EXPECT_EQ(bracketed(source), expected);
  }
}

TEST(Jinja, ErrorsNameTheLineAndTheCause) {
  for (const auto& [source, expected] : {
           std::array{"a\n{% include 'x' %}", "line 2: the tag \"include\" is out of place or not supported"},
           {"\n\n{{ 1 | wordwrap }}", "line 3: the filter \"wordwrap\" is not supported"},
           {"{% if true %}", "expected {% endif %} but found the end"},
           {"{{ 'open }}", "a string is never closed"},
           {"{{ 1 +\n}}", "line 2: expected a value"},
           {"{{ missing.x }}", "an undefined value has no item \"x\""},
           {"{{ [].append(1) }}", "a list has no method \"append\""},
           {"{{ 'a' + 1 }}", "between a string and an integer"},
           {"{{ 2 ** 64 }}", "more than 64 bits"},
       }) {
    const std::string text = source;
    EXPECT_ERROR(render(text), expected);
  }
}

TEST(Jinja, BoundsRecursion) {
  constexpr int kDeep = 5000;
  EXPECT_ERROR(render("{{ " + repeated("(", kDeep) + "1" + repeated(")", kDeep) + " }}"), "nests deeper");
  EXPECT_ERROR(render("{{ " + repeated("not ", kDeep) + "1 }}"), "nests deeper");
  EXPECT_ERROR(render("{{ 1" + repeated(" + 1", kDeep) + " }}"), "too long");
  EXPECT_ERROR(render(repeated("{% if 1 %}", kDeep)), "nests deeper");
  EXPECT_ERROR(render("{% if 0 %}" + repeated("{% elif 0 %}", kDeep)), "nests deeper");
  EXPECT_ERROR(render("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}"), "recurses too deeply");
  EXPECT_ERROR(
      render("{% set n = namespace(x=0) %}{% for _ in range(999) %}{% set n.x = [n.x] %}{% endfor %}"),
      "nests deeper");
}

TEST(Jinja, BoundsWork) {
  EXPECT_ERROR(render("{{ 'ab' * 10 ** 15 }}"), "larger than");
  EXPECT_ERROR(render("{{ range(10 ** 9) }}"), "limited to");
  EXPECT_ERROR(
      render("{% set n = namespace(x=0) %}{% for _ in range(99) %}{% set n.x = [n.x, n.x] %}{% endfor %}"),
      "larger than");
  EXPECT_ERROR(
      render("{% set s = 'a' * 999999 %}{% for _ in range(99999) %}{% set t = s == s %}{% endfor %}"),
      "too much work");
}

TEST(Jinja, ADamagedTemplateRendersOrIsRefused) {
  const std::string source = test::pocket_file("chat_template.jinja");
  std::mt19937 random(2);
  int refused = 0;
  constexpr int kRounds = 500;
  for (int round = 0; round < kRounds; ++round) {
    std::string damaged = source;
    const std::string patch = source.substr(random() % source.size(), random() % 6);
    const size_t place = random() % source.size();
    damaged.replace(place, random() % 6, patch);
    try {
      render(damaged, R"({"messages": [{"role": "user", "content": "Hi"}], "tools": [{"a": 1}]})");
    } catch (const TemplateError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 0);
  EXPECT_LT(refused, kRounds);
}

}  // namespace
}  // namespace bellows::jinja
