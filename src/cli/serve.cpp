#include "cli/serve.h"

#include <fmt/format.h>

#include <cstdio>

#include "base/error.h"
#include "base/log.h"
#include "cli/chat_model.h"
#include "cli/interrupt.h"
#include "server/api.h"

namespace bellows {
namespace {

constexpr std::chrono::milliseconds kWatchInterval{50};

constexpr std::string_view kWelcome = R"(
Serving {0} at {1}/v1 (Ctrl-C stops). Try:

  curl {1}/v1/chat/completions -H 'Content-Type: application/json' \
    -d '{{"messages": [{{"role": "user", "content": "Hello"}}]}}'

)";

}  // namespace

int run_serve(const ServeOptions& options) {
  std::signal(SIGPIPE, SIG_IGN);  // the server outlives whoever reads its log
  // Before the model, so that a busy port costs no wait.
  HttpServer server({.host = options.host,
                     .port = static_cast<uint16_t>(options.port),
                     .max_body_bytes = options.max_body_mib * kMiB},
                    api_refusal);
  if (!server.is_loopback()) log_warning("Anyone who can reach {} can use this server.", options.host);

  ChatModel model(options.engine);
  const ChatService service(model.text(), model.engine(), options.default_max_tokens);
  const std::string& name =
      options.served_model_name.empty() ? options.engine.model : options.served_model_name;

  const Interrupt interrupt({SIGINT, SIGTERM});
  const HttpServer::Serving serving = server.serve(make_api(service, name));
  fmt::print(kWelcome, escape_controls(name), server.url());
  std::fflush(stdout);

  while (!interrupt.token().stop_requested()) {
    require(model.engine().healthy(), "The device was lost, so no request can succeed. Restart the server.");
    std::this_thread::sleep_for(kWatchInterval);
  }
  log_info("Stopping.");
  return 0;
}

}  // namespace bellows
