// Answers a JSON list of questions on stdin with a JSON list on stdout.
//   text_driver encode MODEL_FOLDER   "text" -> {"ids": [...], "decoded": "..."}
//   text_driver render                {"template": "...", "variables": {...}} -> {"text": "..."}
//                                     or {"error": "..."}

#include <nlohmann/json.hpp>

#include <iostream>
#include <iterator>

#include "text/jinja/template.h"
#include "text/jinja/value.h"
#include "text/text_model.h"

namespace bellows {
namespace {

Json encode(const Json& texts, const std::filesystem::path& folder) {
  const TextModel model = TextModel::load(folder);
  Json answers = Json::array();
  for (const Json& text : texts) {
    const std::vector<Token> ids = model.raw_prompt(text.get<std::string>()).tokens;
    answers.push_back({{"ids", ids}, {"decoded", model.tokenizer().decode(ids)}});
  }
  return answers;
}

Json render(const Json& questions) {
  Json answers = Json::array();
  for (const Json& question : questions) {
    jinja::Variables variables;
    for (const auto& [name, value] : question.at("variables").items())
      variables[name] = jinja::Value::from_json(value);
    try {
      answers.push_back(
          {{"text", jinja::Template(question.at("template").get<std::string>()).render(variables).text()}});
    } catch (const jinja::TemplateError& error) {
      answers.push_back({{"error", error.what()}});
    }
  }
  return answers;
}

Json answer(const std::vector<std::string_view>& arguments) {
  const bool encodes = arguments.size() == 2 && arguments[0] == "encode";
  require(encodes || (arguments.size() == 1 && arguments[0] == "render"),
          "usage: text_driver encode FOLDER | render");
  const Json questions = parse_json(std::string(std::istreambuf_iterator<char>(std::cin), {}), "stdin");
  return encodes ? encode(questions, arguments[1]) : render(questions);
}

}  // namespace
}  // namespace bellows

int main(int argc, char** argv) {
  try {
    std::cout << bellows::answer({argv + 1, argv + argc}) << '\n';
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
