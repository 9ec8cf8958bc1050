#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "base/error.h"
#include "checkpoint/hub/options.h"

namespace bellows::hub {

/// A failure that may pass: no connection, a broken transfer or a busy server.
class NetworkError : public Error {
 public:
  using Error::Error;
};

struct Response {
  long status = 0;
  std::map<std::string, std::string, std::less<>> headers;  // by lower-case name

  [[nodiscard]] bool ok() const { return status == 200 || status == 206; }

  /// Empty if absent.
  [[nodiscard]] std::string_view header(std::string_view name) const;
};

/// Takes the body of a successful response, piece by piece. What it throws ends the transfer and is passed
/// on.
using BodySink = std::function<void(const Response& response, std::string_view piece)>;

/// Asks for the bytes from `offset` on, and follows redirects. A server may answer 200 and send them all.
Response http_get(const Options& options, const std::string& url, size_t offset, const BodySink& sink);

/// Follows redirects, but not one that `suffices`.
Response http_head(const Options& options, const std::string& url,
                   const std::function<bool(const Response&)>& suffices);

}  // namespace bellows::hub
