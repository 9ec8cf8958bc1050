#include "server/api.h"

#include <fmt/format.h>

#include <array>
#include <charconv>
#include <ctime>

#include "base/log.h"
#include "server/openai/completions.h"
#include "server/openai/wire.h"

namespace bellows {
namespace {

struct Call {
  const ChatService& service;
  const openai::ModelCard& card;
  const HttpRequest& request;
  HttpExchange& exchange;
  std::string_view subpath;  // what follows a route that ends in a slash
};

/// `answer` returns a note for the log, or "" if the request is too routine for a line.
struct Route {
  std::string_view method;
  std::string_view path;
  std::string (*answer)(const Call&);
};

std::string percent_decode(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    uint8_t byte = 0;
    const char* digits = text.data() + i + 1;
    const bool is_escape = text[i] == '%' && i + 2 < text.size() &&
                           std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    decoded += is_escape ? static_cast<char>(byte) : text[i];
    if (is_escape) i += 2;
  }
  return decoded;
}

/// A web page can post other types to any address without asking, so this also keeps pages away from the
/// model.
std::string_view json_body(const HttpRequest& request) {
  const std::string_view header = request.header("Content-Type");
  std::string type(header.substr(0, header.find_first_of("; \t")));
  for (char& c : type) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  require(type == "application/json", "The request needs the header 'Content-Type: application/json'.");
  return request.body;
}

template <openai::Endpoint kEndpoint>
std::string complete(const Call& call) {
  return openai::complete(kEndpoint, json_body(call.request), call.request.header("X-Session-Id"),
                          call.service, call.exchange);
}

std::string list_models(const Call& call) {
  call.exchange.reply({.body = openai::model_list_json(call.card)});
  return "ok";
}

std::string show_model(const Call& call) {
  if (const std::string name = percent_decode(call.subpath); name != call.card.name) {
    throw ApiError(kUnknownModel,
                   fmt::format("The model '{}' does not exist. This server has '{}'.", name, call.card.name));
  }
  call.exchange.reply({.body = openai::model_json(call.card)});
  return "ok";
}

std::string check_health(const Call& call) {
  call.service.require_healthy();
  call.exchange.reply({});
  return "";
}

constexpr auto kRoutes = std::to_array<Route>({
    {.method = "POST", .path = "/v1/chat/completions", .answer = complete<openai::Endpoint::Chat>},
    {.method = "POST", .path = "/v1/completions", .answer = complete<openai::Endpoint::Completion>},
    {.method = "GET", .path = "/v1/models", .answer = list_models},
    {.method = "GET", .path = "/v1/models/", .answer = show_model},
    {.method = "GET", .path = "/health", .answer = check_health},
    {.method = "GET", .path = "/health_generate", .answer = check_health},
});

const Route& find_route(std::string_view path) {
  for (const Route& route : kRoutes) {
    if (route.path.ends_with('/') ? path.starts_with(route.path) : path == route.path) return route;
  }
  throw ApiError({.status = 404},
                 fmt::format("There is nothing at {}. To chat, POST to /v1/chat/completions.", path));
}

/// An error's message can quote the request, so the note leaves it out.
std::string refuse(HttpExchange& exchange, const Fault& fault, std::string_view message,
                   HttpHeaders headers = {}) {
  exchange.reply(
      {.status = fault.status, .body = openai::error_json(fault, message), .headers = std::move(headers)});
  const std::string_view cause = fault.field.empty() ? fault.code : fault.field;
  return fmt::format("refused with {}{}{}", fault.status, cause.empty() ? "" : ", ", cause);
}

std::string dispatch(std::string_view path, Call call) {
  try {
    const Route& route = find_route(path);
    const std::string_view method =
        call.request.method == "HEAD" ? "GET" : std::string_view(call.request.method);
    if (method != route.method) {
      return refuse(call.exchange, {.status = 405}, fmt::format("Use {} for {}.", route.method, path),
                    {{"Allow", route.method == "GET" ? "GET, HEAD" : std::string(route.method)}});
    }
    call.subpath = path.substr(route.path.size());
    return route.answer(call);
  } catch (const ApiError& error) {
    return refuse(call.exchange, error.fault(), error.what());
  } catch (const Error& error) {
    return refuse(call.exchange, {}, error.what());
  }
}

}  // namespace

HttpHandler make_api(const ChatService& service, std::string model_name) {
  openai::ModelCard card{
      .name = std::move(model_name), .context = service.source().context(), .created = std::time(nullptr)};
  return [&service, card = std::move(card)](const HttpRequest& request, HttpExchange& exchange) {
    const std::string_view path = std::string_view(request.target).substr(0, request.target.find('?'));
    const std::string note =
        dispatch(path, {.service = service, .card = card, .request = request, .exchange = exchange});
    if (!note.empty()) log_info("{:.16} {:.200}: {}", request.method, path, note);
  };
}

HttpResponse api_refusal(int status, std::string_view message) {
  return {.status = status, .body = openai::error_json({.status = status}, message)};
}

}  // namespace bellows
