#include "text/output_parser.h"

#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include <array>
#include <random>

#include "support/test_data.h"
#include "text/unicode.h"
#include "text_fixtures.h"

namespace bellows {
namespace {

using test::pocket_text;
using Tokens = std::vector<Token>;

constexpr Token kEndOfTurn = 982;

/// "reasoning|content|name{arguments}...".
std::string describe(const ChatMessage& reply) {
  std::string text = reply.reasoning + '|' + reply.content + '|';
  for (const ToolCall& call : reply.calls) text += call.name + call.arguments;
  return text;
}

/// One reply's circumstances.
struct Scene {
  const TextModel* model = &pocket_text();
  Prompt prompt{.is_chat = true,
                .tools = read_tools(parse_json(R"([{"function": {"name": "f", "parameters": {
      "properties": {"s": {"type": "string"}, "i": {"type": "integer"}, "n": {"type": "number"},
                     "b": {"type": "boolean"}, "o": {"type": "object"}, "maybe": {"type": ["string", "null"]},
                     "ref": {"$ref": "#/$defs/count"}, "loop": {"$ref": "#/$defs/loop"}},
      "$defs": {"count": {"anyOf": [{"type": "int"}, {"type": "null"}]},
                "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, {"$ref": "#/$defs/loop"}]}}}}}])",
                                               "tools"))};
  OutputOptions options{.stop_tokens = {kEndOfTurn}};
  ReplySummary summary;

  /// Feeds `step` tokens at a time.
  ChatMessage parse(std::span<const Token> tokens, size_t step) {
    OutputParser parser(*model, prompt, options);
    ChatMessage reply;
    const auto take = [&](const std::vector<ChatEvent>& events) {
      for (const ChatEvent& event : events) EXPECT_TRUE(!event.text.empty() && is_valid_utf8(event.text));
      collect(events, reply);
    };
    for (size_t at = 0; at < tokens.size(); at += step)
      take(parser.feed(tokens.subspan(at, std::min(step, tokens.size() - at))));
    take(parser.finish());
    summary = parser.summary();
    for (const ToolCall& call : reply.calls) EXPECT_TRUE(Json::accept(call.arguments)) << call.arguments;
    return reply;
  }

  /// The same text with one token for each byte, the control tokens apart.
  [[nodiscard]] Tokens spelled_out(const Tokens& tokens) const {
    std::array<Token, 256> byte_tokens{};
    for (Token token = 0; token < 256; ++token)
      byte_tokens[static_cast<uint8_t>(model->tokenizer().bytes(token)[0])] = token;
    Tokens result;
    for (const Token token : tokens) {
      if (token >= 980) {
        result.push_back(token);
        continue;
      }
      for (const char byte : model->tokenizer().bytes(token))
        result.push_back(byte_tokens[static_cast<uint8_t>(byte)]);
    }
    return result;
  }

  /// Also checks that it makes no difference how the text is cut into tokens, or the tokens into steps.
  std::string read(std::string_view text) {
    const Tokens tokens = model->tokenizer().encode(text);
    const std::string by_byte = describe(parse(spelled_out(tokens), 1));
    const std::string by_threes = describe(parse(tokens, 3));
    std::string whole = describe(parse(tokens, tokens.size()));
    EXPECT_EQ(by_byte, whole) << text;
    EXPECT_EQ(by_threes, whole) << text;
    return whole;
  }

  /// What the parser has passed on before the reply ends.
  [[nodiscard]] std::string so_far(std::string_view text) const {
    ChatMessage reply;
    collect(OutputParser(*model, prompt, options).feed(model->tokenizer().encode(text)), reply);
    return describe(reply);
  }
};

std::string call_with(const std::string& key, const std::string& value) {
  return "<|call|>\n<function=f>\n<parameter=" + key + ">\n" + value +
         "\n</parameter>\n</function>\n<|/call|>";
}

TEST(OutputParser, ReadsVolundrsParserCases) {
  const auto path = test::reference_path("fixtures/volundr-chat/parser_cases.json");
  if (!path) GTEST_SKIP() << "BELLOWS_REFERENCE_DIR has no fixtures/volundr-chat";
  const Json file = read_json_file(*path);
  ASSERT_FALSE(file.at("cases").empty());
  for (const Json& each : file.at("cases")) {
    Scene scene;
    scene.prompt.starts_in_reasoning = each.at("thinking");
    const Json& set = each.at("tools");
    scene.prompt.tools = read_tools(set.is_null() ? set : file.at("tool_sets").at(set.get<std::string>()));
    const Json& expected = each.at("expected");
    ChatMessage reply{.content = expected.at("content"), .reasoning = expected.at("reasoning")};
    for (const Json& call : expected.at("tool_calls"))
      reply.calls.push_back({call.at("name"), call.at("arguments")});
    // One case notes that its number lost digits, and that keeping them is right too.
    EXPECT_EQ(scene.read(each.at("text").get<std::string>()),
              test::replace_all(describe(reply), "12345678901234567168", "12345678901234567891"));
  }
}

TEST(OutputParser, TypesArgumentsByTheirSchema) {
  for (const auto& [key, value, json] : {
           std::array{"s", "null", "\"null\""},
           {"s", "", "\"\""},
           {"maybe", "NULL", "null"},
           {"maybe", "None", "null"},
           {"maybe", "nullify", "\"nullify\""},
           {"i", " -0_07 ", "-7"},
           {"i", "123456789012345678901234567890", "123456789012345678901234567890"},
           {"i", "None", "\"None\""},
           {"i", "1.5", "\"1.5\""},
           {"n", "1e-7", "1e-07"},
           {"n", "Infinity", "\"Infinity\""},
           {"n", "nan", "\"nan\""},
           {"b", "FALSE", "false"},
           {"b", "perhaps", "\"perhaps\""},
           {"o", "{'a': (None, -1.5),\n 'b': 'it\\'s'}", R"({"a": [null, -1.5], "b": "it's"})"},
           {"o", "[1e999]", "\"[1e999]\""},
           {"o", "[1 + 1]", "\"[1 + 1]\""},
           {"ref", "3", "3"},
           {"ref", "None", "null"},
           {"loop", "3", "\"3\""},
           {"undeclared", "3", "\"3\""},
       }) {
    EXPECT_EQ(Scene().read(call_with(key, value)), "||f{\"" + std::string(key) + "\": " + json + "}");
  }
  EXPECT_EQ(Scene().read(call_with("i", "")), "||f{}");
}

TEST(OutputParser, KeepsTagsThatAreInsideAValue) {
  for (const std::string value :
       {"a </parameter> b", "</parameter>", "a\n</parameter>\nb", "a\n</function>", "a\n<parameter=other>\nb",
        "a\n<parameter=s>\nb", "a</parameter>\n<parameter=other>", "a\n</parameter>\n</function>\nb",
        "\n\na\n\n", "print('<|call|> <|/call|> <|/think|>')"}) {
    EXPECT_EQ(Scene().read(call_with("s", value)), "||f{\"s\": " + Json(value).dump() + "}");
  }
}

TEST(OutputParser, ToleratesSloppyCalls) {
  EXPECT_EQ(
      Scene().read(
          "<|call|><function=f><parameter=s>a</parameter><parameter=i>2</parameter></function><|/call|>"),
      R"(||f{"s": "a", "i": 2})");
  EXPECT_EQ(
      Scene().read(
          "<|call|>\n<function=f>\n<parameter=s>\na\n<|call|>\n<function=g>\n</function>\n<function=h>"),
      R"(||f{"s": "a"}g{}h{})");
}

TEST(OutputParser, ACutCallIsValidJsonAndEndsByLength) {
  Scene scene;
  const std::string value = "é \"q\"\nline";
  const Tokens tokens = scene.spelled_out(pocket_text().tokenizer().encode(call_with("s", value)));
  for (size_t size = 0; size <= tokens.size(); ++size) {
    const ChatMessage reply = scene.parse(std::span(tokens).first(size), 2);
    EXPECT_EQ(scene.summary.end, ReplyEnd::Length);
    EXPECT_EQ(reply.content, "");
    const std::string kept = reply.calls.empty() ? "" : Json::parse(reply.calls[0].arguments).value("s", "");
    EXPECT_TRUE(value.starts_with(kept) || kept == "\uFFFD") << kept;
  }
  scene.read(call_with("s", value) + "<|agens_end|>");
  EXPECT_EQ(scene.summary.end, ReplyEnd::ToolCalls);
}

TEST(OutputParser, StreamsAStringAsItGrows) {
  EXPECT_EQ(Scene().so_far("<|call|>\n<function=f>\n<parameter=s>\none\ntwo\n</par"),
            R"(||f{"s": "one\ntwo)");
}

TEST(OutputParser, OnlyAWholeCallCountsInsideReasoning) {
  Scene scene;
  scene.prompt.starts_in_reasoning = true;
  EXPECT_EQ(scene.read("a" + call_with("i", "1") + "\nb<|/think|>c"), R"(ab|c|f{"i": 1})");
  EXPECT_EQ(scene.read("use <|call|> here<|/think|>c"), "use <|call|> here|c|");
  EXPECT_EQ(scene.read("<|call|><function=f> no<|/think|>c"), "<|call|><function=f> no|c|");
}

TEST(OutputParser, WhatOnlyLooksLikeStructureIsText) {
  EXPECT_EQ(Scene().read("a <function=f> <|call|> b<|/call|><|think|><|/think|>"),
            "|a <function=f> <|call|> b<|/call|><|think|><|/think|>|");
  Scene scene;
  scene.prompt.starts_in_reasoning = true;
  const Tokens spelled =
      pocket_text().tokenizer().encode(MarkedText::quote("<|/think|>"), pocket_text().format().markers());
  EXPECT_EQ(describe(scene.parse(spelled, 1)), "<|/think|>||");
}

TEST(OutputParser, StopStringsApplyToTheAnswerOnly) {
  Scene scene;
  scene.prompt.starts_in_reasoning = true;
  scene.options.stop_strings = {"", "aab", "世界"};
  EXPECT_EQ(scene.read("aab<|/think|>x aaab y"), "aab|x a|");
  EXPECT_EQ(scene.summary.end, ReplyEnd::Stop);
  EXPECT_EQ(scene.summary.stop_string, "aab");
  EXPECT_EQ(scene.so_far("<|/think|>x 世"), "|x |");
  EXPECT_EQ(scene.read("<|/think|>x 世"), "|x 世|");
  EXPECT_EQ(scene.summary.end, ReplyEnd::Length);
  EXPECT_EQ(scene.read("<|/think|>aa" + call_with("s", "aab")), R"(|aa|f{"s": "aab"})");
  scene.options.keep_stop = true;
  EXPECT_EQ(scene.read("<|/think|>世界!"), "|世界|");
}

TEST(OutputParser, CountsTokensUpToTheStop) {
  Scene scene;
  scene.options.stop_strings = {"b"};
  scene.parse(scene.spelled_out(pocket_text().tokenizer().encode("<|think|>r<|/think|>abc")), 9);
  EXPECT_EQ(scene.summary.tokens, 5);
  EXPECT_EQ(scene.summary.reasoning_tokens, 3);
}

TEST(OutputParser, ARawCompletionIsAllContent) {
  Scene scene;
  scene.prompt = {};
  const std::string text = "<|think|>a<|endoftext|><|/think|>b<|agens_end|>c";
  EXPECT_EQ(scene.read(text), "|<|think|>a<|/think|>b|");
  EXPECT_EQ(scene.summary.stop_token, kEndOfTurn);
  scene.options.skip_special_tokens = false;
  scene.options.keep_stop = true;
  EXPECT_EQ(scene.read(text), "|<|think|>a<|endoftext|><|/think|>b<|agens_end|>|");
}

TEST(OutputParser, ReasoningCanStayInTheContent) {
  Scene scene;
  scene.prompt.starts_in_reasoning = true;
  scene.options.separate_reasoning = false;
  EXPECT_EQ(scene.read("a<|/think|>b"), "|a<|/think|>b|");
}

TEST(OutputParser, ReadsQwensCalls) {
  const TextModel tags = test::qwen_text("<function=");
  EXPECT_EQ(Scene{&tags}.read(
                "<tool_call>\n<function=f>\n<parameter=i>\n1\n</parameter>\n</function>\n</tool_call>"),
            R"(||f{"i": 1})");

  const TextModel objects = test::qwen_text("<tool_call>");
  Scene scene{&objects};
  EXPECT_EQ(scene.read("<think>r</think>c<tool_call>\n{\"name\": \"f\", \"arguments\": "
                       "{\"s\":\"}</tool_call>\"}}\n</tool_call>"),
            R"(r|c|f{"s": "}</tool_call>"})");
  EXPECT_EQ(scene.so_far(R"(<tool_call>{"name": "f", "arguments": {"s": "gro)"), R"(||f{"s": "gro)");
  EXPECT_EQ(scene.read(R"(<tool_call>{"name": "f", "arguments": {"s": "a", "i)"), R"(||f{"s": "a"})");
  EXPECT_EQ(
      scene.read(
          R"(<tool_call>{"arguments": {"i": 1}, "name": "f"}</tool_call><tool_call>{"name": "g"}</tool_call>)"),
      R"(||f{"i": 1}g{})");
  EXPECT_EQ(scene.read("<tool_call> no</tool_call>"), "|<tool_call> no</tool_call>|");
}

TEST(OutputParser, AnySplitOfAnyOutputParsesAsTheWholeDoes) {
  const TextModel objects = test::pocket_text_with({{"chat_template.jinja", "calls are JSON"}});
  constexpr std::array kPieces{"<|call|>",
                               "<|call|>\n<function=f>\n",
                               "<|call|>\n<function=f>\n<parameter=s>\n",
                               "<|/call|>",
                               "<|think|>",
                               "<|/think|>",
                               "<function=g>",
                               "</function>",
                               "<parameter=s>",
                               "<parameter=i>\n",
                               "<parameter=o>",
                               "<parameter=maybe>\n",
                               "</parameter>",
                               "\n</parameter>\n",
                               R"(<|call|>{"name": "f", "arguments": {"s": )",
                               "\n",
                               "\n",
                               " ",
                               "<",
                               ">",
                               "\"",
                               "\\",
                               "\\u00",
                               "{",
                               "}",
                               "[",
                               ",",
                               ":",
                               "null",
                               "12",
                               "ST",
                               "OP",
                               "the ",
                               "é",
                               "🦊"};
  std::mt19937 random(3);
  int calls = 0;
  Scene scene;
  const std::vector<Tool> tools = scene.prompt.tools;
  scene.options.stop_strings = {"STOP", "\n\n<"};
  for (int round = 0; round < 3000 && !HasFailure(); ++round) {
    scene.model = round % 3 == 0 ? &objects : &pocket_text();
    scene.prompt.starts_in_reasoning = random() % 2 == 0;
    scene.prompt.tools = random() % 8 == 0 ? std::vector<Tool>() : tools;
    std::string text;
    for (size_t i = random() % 30; i > 0; --i) text += kPieces[random() % kPieces.size()];
    if (!scene.read(text).ends_with('|')) ++calls;
  }
  EXPECT_GT(calls, 500);
}

}  // namespace
}  // namespace bellows
