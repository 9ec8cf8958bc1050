#include "server/openai/wire.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <ctime>
#include <random>

namespace bellows::openai {
namespace {

using Kind = ChatEvent::Kind;

/// An error message may quote bytes that are not UTF-8.
std::string dump(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

Json or_null(std::string_view text) { return text.empty() ? Json() : Json(text); }

std::string random_hex(size_t digits) {
  std::random_device entropy;
  std::string hex;
  while (hex.size() < digits) hex += fmt::format("{:08x}", entropy());
  hex.resize(digits);
  return hex;
}

/// The later fragments of a streamed call have no name and no id.
Json call_json(int index, const std::optional<std::string>& name, std::string_view arguments) {
  return {{"id", name ? Json("call_" + random_hex(24)) : Json()},
          {"index", index},
          {"type", "function"},
          {"function", {{"name", name ? Json(*name) : Json()}, {"arguments", arguments}}}};
}

Json message_json(const ChatMessage& message) {
  Json calls;
  for (const ToolCall& call : message.calls) {
    calls.push_back(call_json(static_cast<int>(calls.size()), call.name, call.arguments));
  }
  return {{"role", "assistant"},
          {"content", message.content},
          {"reasoning_content", or_null(message.reasoning)},
          {"tool_calls", std::move(calls)}};
}

Json delta_json(const ChatEvent& event, bool tools_active) {
  if (event.kind == Kind::Reasoning) return {{"reasoning_content", event.text}};
  if (!tools_active) return {{"reasoning_content", nullptr}, {"content", event.text}};
  Json calls;
  if (event.kind == Kind::CallStart) calls.push_back(call_json(event.call, event.text, ""));
  if (event.kind == Kind::Arguments) calls.push_back(call_json(event.call, std::nullopt, event.text));
  return {{"role", nullptr},
          {"content", event.kind == Kind::Content ? Json(event.text) : Json()},
          {"reasoning_content", nullptr},
          {"tool_calls", std::move(calls)}};
}

std::string_view finish_reason(ReplyEnd end) {
  if (end == ReplyEnd::ToolCalls) return "tool_calls";
  return end == ReplyEnd::Stop ? "stop" : "length";
}

Json matched_stop(const ReplySummary& summary, bool streamed) {
  if (summary.end == ReplyEnd::ToolCalls && !streamed) return nullptr;
  if (summary.stop_string) return *summary.stop_string;
  return summary.stop_token ? Json(*summary.stop_token) : Json();
}

Json model_object(const ModelCard& card) {
  return {{"id", card.name},         {"object", "model"},
          {"created", card.created}, {"agens_version", BELLOWS_VERSION},
          {"owned_by", "bellows"},   {"root", card.name},
          {"parent", nullptr},       {"max_model_len", card.context}};
}

std::string_view flat_type(const Fault& fault) {
  if (fault.code == kTemplateRefusal.code) return "BadRequest";
  if (fault.status == 404) return "NotFoundError";
  if (fault.status == 503) return "ServiceUnavailableError";
  return fault.status < 500 ? "BadRequestError" : "InternalServerError";
}

Json flat_error(const Fault& fault, std::string_view message) {
  return {{"object", "error"},
          {"message", message},
          {"type", flat_type(fault)},
          {"param", nullptr},
          {"code", fault.status}};
}

}  // namespace

ReplyWriter::ReplyWriter(Envelope envelope, const Reply& reply)
    : envelope_(std::move(envelope)),
      reply_(reply),
      id_(envelope_.id.value_or(random_hex(32))),
      created_(std::time(nullptr)) {}

std::string ReplyWriter::whole(const ChatMessage& message) const {
  Json json = frame(is_chat() ? message_json(message) : Json(message.content), true);
  json["usage"] = usage();
  json["metadata"] = {{"weight_version", "default"}};
  return dump(json);
}

std::vector<std::string> ReplyWriter::chunks(const std::vector<ChatEvent>& events) {
  std::vector<std::string> texts;
  if (!std::exchange(opened_, true) && is_chat()) {
    texts.push_back(
        dump(frame({{"reasoning_content", nullptr}, {"role", "assistant"}, {"content", ""}}, false)));
  }
  for (const ChatEvent& event : events) texts.push_back(chunk(event));
  return texts;
}

std::vector<std::string> ReplyWriter::last_chunks() const {
  Json finish = frame(is_chat() ? Json{{"reasoning_content", nullptr}} : Json(""), true);
  if (!is_chat()) finish["usage"] = envelope_.running_usage ? usage() : Json();
  std::vector<std::string> texts = {dump(finish)};
  if (envelope_.final_usage) {
    Json json = head();
    json["choices"] = Json::array();
    json["usage"] = usage();
    texts.push_back(dump(json));
  }
  return texts;
}

Json ReplyWriter::head() const {
  const std::string_view chat_object = envelope_.stream ? "chat.completion.chunk" : "chat.completion";
  return {{"id", id_},
          {"object", is_chat() ? chat_object : "text_completion"},
          {"created", created_},
          {"model", envelope_.model}};
}

Json ReplyWriter::usage() const {
  const ReplySummary summary = reply_.summary();
  return {{"prompt_tokens", reply_.prompt_tokens()},
          {"total_tokens", reply_.prompt_tokens() + summary.tokens},
          {"completion_tokens", summary.tokens},
          {"prompt_tokens_details", {{"cached_tokens", reply_.cached_tokens()}}},
          {"reasoning_tokens", summary.reasoning_tokens}};
}

Json ReplyWriter::frame(Json payload, bool is_last) const {
  const ReplySummary summary = reply_.summary();
  const char* chat_key = envelope_.stream ? "delta" : "message";
  Json choice = {{"index", 0},
                 {is_chat() ? chat_key : "text", std::move(payload)},
                 {"logprobs", nullptr},
                 {"finish_reason", is_last ? Json(finish_reason(summary.end)) : Json()},
                 {"matched_stop", is_last ? matched_stop(summary, envelope_.stream) : Json()}};
  Json json = head();
  json["choices"].push_back(std::move(choice));
  return json;
}

std::string ReplyWriter::chunk(const ChatEvent& event) const {
  Json json = frame(is_chat() ? delta_json(event, envelope_.tools_active) : Json(event.text), false);
  if (envelope_.running_usage) {
    json["usage"] = usage();
  } else if (!is_chat() || (envelope_.tools_active && event.kind != Kind::Reasoning)) {
    json["usage"] = nullptr;
  }
  return dump(json);
}

std::string model_json(const ModelCard& card) { return dump(model_object(card)); }

std::string model_list_json(const ModelCard& card) {
  return dump({{"object", "list"}, {"data", Json::array({model_object(card)})}});
}

std::string error_json(const Fault& fault, std::string_view message) {
  Json json = flat_error(fault, message);
  json["error"] = {{"message", message},
                   {"type", fault.status < 500 ? "invalid_request_error" : "server_error"},
                   {"param", or_null(fault.field)},
                   {"code", or_null(fault.code)}};
  return dump(json);
}

std::string error_event(const Fault& fault, std::string_view message) {
  return dump({{"error", flat_error(fault, message)}});
}

}  // namespace bellows::openai
