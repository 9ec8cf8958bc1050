#include "server/openai/completions.h"

#include "server/openai/wire.h"

namespace bellows::openai {
namespace {

/// Of a reply that is not Complete. If anyone still listens to a cancelled one, it is the server that is
/// leaving.
ApiError failure(const Reply& reply) {
  if (reply.state() == ReplyState::Failed) return {{.status = 500}, reply.error()};
  return {{.status = 503},
          "The reply was cancelled: the server is stopping, or the client closed the connection."};
}

void send_whole(Reply& reply, const ReplyWriter& writer, HttpExchange& exchange) {
  ChatMessage message{.role = Role::Assistant};
  while (const auto events = reply.next(exchange.abandoned())) collect(*events, message);
  if (reply.state() == ReplyState::Complete) {
    exchange.reply({.body = writer.whole(message)});
  } else {
    const ApiError error = failure(reply);
    exchange.reply({.status = error.fault().status, .body = error_json(error.fault(), error.what())});
  }
}

void send_stream(Reply& reply, ReplyWriter& writer, HttpExchange& exchange) {
  exchange.open_stream();
  while (const auto events = reply.next(exchange.abandoned())) {
    for (const std::string& chunk : writer.chunks(*events)) exchange.send_event(chunk);
  }
  if (reply.state() == ReplyState::Complete) {
    for (const std::string& chunk : writer.last_chunks()) exchange.send_event(chunk);
  } else {
    const ApiError error = failure(reply);
    exchange.send_event(error_event(error.fault(), error.what()));
  }
  exchange.send_event(kStreamEnd);
}

}  // namespace

std::string complete(Endpoint endpoint, std::string_view body, std::string_view session_id,
                     const ChatService& service, HttpExchange& exchange) {
  Request request = read_request(endpoint, body, service);
  if (!session_id.empty()) request.options.names_session = true;
  Reply reply = service.start(std::move(request.prompt), std::move(request.options));
  ReplyWriter writer(request.envelope, reply);
  if (request.envelope.stream) {
    send_stream(reply, writer, exchange);
  } else {
    send_whole(reply, writer, exchange);
  }
  return reply.describe();
}

}  // namespace bellows::openai
