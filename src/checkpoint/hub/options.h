#pragma once

#include <filesystem>
#include <string>

namespace bellows::hub {

struct Options {
  std::string endpoint = "https://huggingface.co";  // without a final slash
  std::string token;                                // sent to the endpoint's own scheme, host and port only
  std::filesystem::path cache;                      // the folder that holds models--*
  std::filesystem::path certificates;               // a CA bundle; libcurl's own if empty
  bool offline = false;
  int stall_seconds = 30;  // a transfer that is silent for this long has failed
};

}  // namespace bellows::hub
