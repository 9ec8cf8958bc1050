#include "server/openai/request.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <limits>
#include <map>

#include "base/error.h"
#include "server/field.h"
#include "server/oversize.h"

namespace bellows::openai {
namespace {

constexpr float kUnbounded = std::numeric_limits<float>::infinity();
constexpr int kDefaultCompletionTokens = 16;
constexpr size_t kMaxStopStrings = 256;
constexpr size_t kMaxStopBytes = 4096;
constexpr size_t kMaxEchoedBytes = 1024;  // of `model` and `rid`, which every chunk repeats
constexpr std::string_view kLeaveOut = "Leave the field out";

/// Ignoring one of these would give a client something other than what it asked for.
void refuse_unsupported(const Field& body) {
  for (const std::string_view name :
       {"json_schema", "regex", "ebnf", "stop_regex", "input_ids", "custom_logit_processor", "functions"}) {
    if (const Field field = body[name]) field.refuse(name, name == "functions" ? "Use tools" : kLeaveOut);
  }
  for (const std::string_view name : {"n", "best_of"}) {
    if (body[name].count(1) > 1) body[name].refuse(fmt::format("{} above 1", name), "Send several requests");
  }
  if (const Field format = body["response_format"]; format && format["type"].string() != "text") {
    format.refuse(R"(a response_format other than {"type": "text"})", "Ask for the format in the prompt");
  }
}

void refuse_unsupported_in_chat(const Field& body) {
  if (body["logprobs"].boolean().value_or(false)) body["logprobs"].refuse("logprobs", kLeaveOut);
  if (body["top_logprobs"].count(0) > 0) body["top_logprobs"].refuse("top_logprobs", kLeaveOut);
  if (const Field budget = body["reasoning_budget"]; budget.count(-1) > 0) {
    budget.refuse("reasoning_budget", "Use reasoning_effort or max_tokens");
  }
}

void refuse_unsupported_in_completion(const Field& body) {
  // Here it is a count, and 0 still asks for the chosen token's.
  if (const Field logprobs = body["logprobs"]; logprobs && logprobs.json() != false) {
    logprobs.refuse("logprobs", kLeaveOut);
  }
  if (body["echo"].boolean().value_or(false)) body["echo"].refuse("echo", kLeaveOut);
  if (!body["suffix"].string().value_or("").empty()) body["suffix"].refuse("suffix", kLeaveOut);
}

Token read_token(const Field& field, const Json& value, int vocabulary) {
  return field.item(value).integer(0, vocabulary - 1).value_or(0);
}

std::vector<Token> read_tokens(const Field& field, int vocabulary) {
  std::vector<Token> tokens;
  if (!field) return tokens;
  if (!field.json().is_array()) field.reject("a list of token ids");
  for (const Json& value : field.json()) tokens.push_back(read_token(field, value, vocabulary));
  return tokens;
}

std::vector<std::pair<Token, float>> read_logit_bias(const Field& field, int vocabulary) {
  if (!field) return {};
  if (!field.json().is_object()) field.reject("an object from token ids to numbers");
  std::map<Token, float> biases;
  for (const auto& [key, value] : field.json().get_ref<const Json::object_t&>()) {
    const Token token = read_token(field, Json(key), vocabulary);
    biases[token] = field.item(value).number(-kUnbounded, kUnbounded).value_or(0);
  }
  return {biases.begin(), biases.end()};
}

void read_sampling(const Field& body, int vocabulary, SamplingOptions& sampling) {
  sampling.temperature = body["temperature"].number(0, kUnbounded).value_or(sampling.temperature);
  sampling.top_p = body["top_p"].positive(1).value_or(sampling.top_p);
  sampling.min_p = body["min_p"].number(0, 1).value_or(sampling.min_p);
  if (const std::optional<int> top_k = body["top_k"].count(-1)) {
    if (top_k == 0) body["top_k"].reject("1 or more, or -1 for no limit");
    sampling.top_k = *top_k < 0 || *top_k >= vocabulary ? 0 : *top_k;
  }
  sampling.presence_penalty = body["presence_penalty"].number(-2, 2).value_or(0);
  sampling.frequency_penalty = body["frequency_penalty"].number(-2, 2).value_or(0);
  sampling.repetition_penalty = body["repetition_penalty"].positive(2).value_or(sampling.repetition_penalty);
  sampling.logit_bias = read_logit_bias(body["logit_bias"], vocabulary);
  sampling.seed = body["seed"].bits();
}

std::vector<std::string> read_stop_strings(const Field& field) {
  if (!field) return {};
  if (field.json().is_string()) return {field.string(kMaxStopBytes).value_or("")};
  if (!field.json().is_array() || field.json().size() > kMaxStopStrings) {
    field.reject(fmt::format("a string or a list of at most {} strings", kMaxStopStrings));
  }
  std::vector<std::string> strings;
  for (const Json& value : field.json())
    strings.push_back(field.item(value).string(kMaxStopBytes).value_or(""));
  return strings;
}

ReplyOptions read_options(const Field& body, SamplingOptions defaults, int vocabulary) {
  ReplyOptions options{.sampling = std::move(defaults)};
  read_sampling(body, vocabulary, options.sampling);
  options.min_tokens = body["min_tokens"].count(0).value_or(0);
  options.ignore_eos = body["ignore_eos"].boolean().value_or(false);
  options.names_session = static_cast<bool>(body["session_id"]);
  options.output.stop_tokens = read_tokens(body["stop_token_ids"], vocabulary);
  options.output.stop_strings = read_stop_strings(body["stop"]);
  options.output.keep_stop = body["no_stop_trim"].boolean().value_or(false);
  options.output.skip_special_tokens = body["skip_special_tokens"].boolean().value_or(true);
  return options;
}

Envelope read_envelope(const Field& body, Endpoint endpoint) {
  return {.endpoint = endpoint,
          .id = body["rid"].string(kMaxEchoedBytes),
          .model = body["model"].string(kMaxEchoedBytes).value_or("default"),
          .stream = body["stream"].boolean().value_or(false),
          .final_usage = body["stream_options"]["include_usage"].boolean().value_or(false),
          .running_usage = body["stream_options"]["continuous_usage_stats"].boolean().value_or(false)};
}

ToolChoice read_tool_choice(const Field& field) {
  if (!field || field.json() == "auto") return ToolChoice::Auto;
  if (field.json() == "none") return ToolChoice::None;
  if (field.json() == "required" || field.json().is_object()) {
    field.refuse("a tool_choice that forces a call", R"(Use "auto", and offer only the tools that you want)");
  }
  field.reject(R"("auto" or "none")");
}

ChatRequest read_chat(const Field& body) {
  ChatRequest chat;
  if (!body["messages"]) body["messages"].reject("a list of at least one message");
  chat.messages = read_messages(body["messages"].json());
  if (const Field tools = body["tools"]) chat.tools = read_tools(tools.json());
  chat.tool_choice = read_tool_choice(body["tool_choice"]);
  chat.thinking = body["enable_thinking"].or_else(body["reasoning"]["enabled"]).boolean();
  chat.reasoning_effort = body["reasoning_effort"].or_else(body["reasoning"]["effort"]).string();
  if (const Field variables = body["chat_template_kwargs"]) {
    if (!variables.json().is_object()) variables.reject("a JSON object");
    chat.template_variables = std::make_shared<const Json>(variables.json());
  }
  chat.continue_final_message = body["continue_final_message"].boolean().value_or(false);
  return chat;
}

Request read_chat_request(const Field& body, const ChatService& service) {
  refuse_unsupported_in_chat(body);
  Request request{.envelope = read_envelope(body, Endpoint::Chat),
                  .options = read_options(body, service.default_sampling(), service.source().vocabulary())};
  ReplyOptions& options = request.options;
  options.max_tokens = body["max_completion_tokens"].or_else(body["max_tokens"]).count(0);
  options.output.separate_reasoning = body["separate_reasoning"].boolean().value_or(true);
  options.filter = {
      .whole_reasoning = !body["stream_reasoning"].boolean().value_or(true),
      .reasoning_if_silent = body["chat_template_kwargs"]["force_nonempty_content"].boolean().value_or(false),
      .single_call = !body["parallel_tool_calls"].boolean().value_or(true)};
  const ChatRequest chat = read_chat(body);
  refuse_oversize(chat, service);
  request.prompt = service.chat_prompt(chat);
  request.envelope.tools_active = !request.prompt.tools.empty();
  return request;
}

Prompt read_raw_prompt(const Field& field, const ChatService& service) {
  constexpr std::string_view kRule = "a string or a list of token ids, and not empty";
  if (!field) field.reject(kRule);
  const Json* prompt = &field.json();
  if (prompt->is_array() && !prompt->empty() && (prompt->front().is_string() || prompt->front().is_array())) {
    if (prompt->size() > 1) field.refuse("several prompts in one request", "Send one request for each");
    prompt = &prompt->front();
  }
  if (prompt->is_array() && !prompt->empty()) {
    return {.tokens = read_tokens(field.item(*prompt), service.source().vocabulary())};
  }
  if (!prompt->is_string() || prompt->get_ref<const std::string&>().empty()) field.reject(kRule);
  const auto& text = prompt->get_ref<const std::string&>();
  refuse_oversize(text, service);
  return service.text().raw_prompt(text);
}

Request read_completion_request(const Field& body, const ChatService& service) {
  refuse_unsupported_in_completion(body);
  const SamplingOptions defaults{.temperature = service.default_sampling().temperature};
  Request request{.envelope = read_envelope(body, Endpoint::Completion),
                  .options = read_options(body, defaults, service.source().vocabulary())};
  request.options.max_tokens =
      body["max_completion_tokens"].or_else(body["max_tokens"]).count(1).value_or(kDefaultCompletionTokens);
  request.prompt = read_raw_prompt(body["prompt"], service);
  return request;
}

}  // namespace

Request read_request(Endpoint endpoint, std::string_view body, const ChatService& service) {
  const Json json = parse_json(body, "The request body");
  require(json.is_object(), "The request body must be a JSON object.");
  const Field root("The request body", json);
  refuse_unsupported(root);
  return endpoint == Endpoint::Chat ? read_chat_request(root, service)
                                    : read_completion_request(root, service);
}

}  // namespace bellows::openai
