#pragma once

#include <string>

#include "cli/engine_flags.h"

namespace bellows {

struct ServeOptions {
  EngineFlags engine;
  std::string host = "127.0.0.1";
  int port = 30000;
  int max_body_mib = 64;
  std::string served_model_name;   // if empty, the model as it was named
  int default_max_tokens = 32768;  // ends a reply that would never end by itself
};

/// Serves until SIGINT or SIGTERM. Throws Error if the device is lost.
int run_serve(const ServeOptions& options);

}  // namespace bellows
