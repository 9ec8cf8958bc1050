#include "checkpoint/hub/http.h"

#include <curl/curl.h>
#include <fmt/format.h>

#include <algorithm>
#include <exception>
#include <memory>

#include "checkpoint/hub/shared_library.h"

namespace bellows::hub {
namespace {

constexpr int kMaxRedirects = 10;
constexpr long kConnectSeconds = 10;
constexpr long kReceiveBytes = 512L << 10;

struct Curl {
  SharedLibrary library{"libcurl.so.4"};
  BELLOWS_IMPORT(curl_global_init);
  BELLOWS_IMPORT(curl_easy_init);
  BELLOWS_IMPORT(curl_easy_cleanup);
  BELLOWS_IMPORT(curl_easy_setopt);
  BELLOWS_IMPORT(curl_easy_getinfo);
  BELLOWS_IMPORT(curl_easy_perform);
  BELLOWS_IMPORT(curl_easy_strerror);
  BELLOWS_IMPORT(curl_slist_append);
  BELLOWS_IMPORT(curl_slist_free_all);

  Curl() {
    require(curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK, "libcurl did not start; reinstall it");
  }
};

const Curl& curl() {
  static const Curl kCurl;
  return kCurl;
}

/// The scheme, host and port.
std::string_view origin_of(std::string_view url) {
  const size_t scheme_end = url.find("://");
  return scheme_end == std::string_view::npos ? "" : url.substr(0, url.find_first_of("/?#", scheme_end + 3));
}

std::string_view trim(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
}

/// One request and its response. A redirect is reported, not followed, so that each hop decides on the token.
class Exchange {
 public:
  /// Without a sink, it is a HEAD request.
  Exchange(const Options& options, const std::string& url, size_t offset, const BodySink& sink)
      : sink_(sink), origin_(origin_of(url)) {
    require(handle_ != nullptr, "libcurl did not start; reinstall it");
    add_header("Accept-Encoding: identity");
    if (offset > 0) add_header(fmt::format("Range: bytes={}-", offset));
    if (!options.token.empty() && origin_ == origin_of(options.endpoint)) {
      add_header("Authorization: Bearer " + options.token);
    }
    set(CURLOPT_URL, url.c_str());
    set(CURLOPT_NOBODY, sink ? 0L : 1L);
    set(CURLOPT_HTTPHEADER, headers_.get());
    set(CURLOPT_USERAGENT, "bellows");
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_LOW_SPEED_TIME, long{options.stall_seconds});
    set(CURLOPT_BUFFERSIZE, kReceiveBytes);
    set(CURLOPT_HEADERFUNCTION, &callback<&Exchange::take_header>);
    set(CURLOPT_HEADERDATA, this);
    set(CURLOPT_WRITEFUNCTION, &callback<&Exchange::take_body>);
    set(CURLOPT_WRITEDATA, this);
    if (!options.certificates.empty()) set(CURLOPT_CAINFO, options.certificates.c_str());
  }
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  Response perform() {
    const CURLcode code = curl().curl_easy_perform(handle_.get());
    if (thrown_) std::rethrow_exception(thrown_);
    require(code != CURLE_PEER_FAILED_VERIFICATION && code != CURLE_SSL_CACERT_BADFILE,
            "cannot verify the certificate of {}; set SSL_CERT_FILE to a CA bundle that covers it", origin_);
    if (code != CURLE_OK) {
      throw NetworkError(fmt::format("cannot download from {}: {}; check the network and try again", origin_,
                                     curl().curl_easy_strerror(code)));
    }
    return response_;
  }

  /// An absolute URL, or empty if the response was no redirect.
  [[nodiscard]] std::string redirect() const {
    const char* url = nullptr;
    get(CURLINFO_REDIRECT_URL, &url);
    return url != nullptr ? url : "";
  }

 private:
  // The parentheses keep curl.h's macros of the same names from expanding.
  template <typename Value>
  void set(CURLoption option, Value value) {
    require((curl().curl_easy_setopt)(handle_.get(), option, value) == CURLE_OK,
            "libcurl refused option {}; install a newer version", static_cast<int>(option));
  }

  template <typename Value>
  void get(CURLINFO info, Value* value) const {
    (curl().curl_easy_getinfo)(handle_.get(), info, value);
  }

  void add_header(const std::string& line) {
    headers_.reset(curl().curl_slist_append(headers_.release(), line.c_str()));
  }

  /// An exception must not unwind through libcurl: it waits until the transfer has stopped.
  template <void (Exchange::*Take)(std::string_view)>
  static size_t callback(char* data, size_t /*one*/, size_t size, void* user) {
    auto* self = static_cast<Exchange*>(user);
    try {
      (self->*Take)({data, size});
      return size;
    } catch (...) {
      self->thrown_ = std::current_exception();
      return 0;
    }
  }

  void take_header(std::string_view line) {
    if (line.starts_with("HTTP/")) response_ = {};  // a proxy's reply may have come first
    get(CURLINFO_RESPONSE_CODE, &response_.status);
    const size_t colon = line.find(':');
    if (colon == std::string_view::npos) return;
    std::string name(line.substr(0, colon));
    for (char& c : name) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
    response_.headers[name] = trim(line.substr(colon + 1));
  }

  void take_body(std::string_view piece) {
    if (response_.ok()) sink_(response_, piece);
  }

  const BodySink& sink_;
  std::string origin_;
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers_{nullptr, curl().curl_slist_free_all};
  std::unique_ptr<CURL, void (*)(CURL*)> handle_{curl().curl_easy_init(), curl().curl_easy_cleanup};
  Response response_;
  std::exception_ptr thrown_;
};

Response follow(const Options& options, std::string url, size_t offset, const BodySink& sink,
                const std::function<bool(const Response&)>& suffices) {
  const bool plain_allowed = url.starts_with("http://");
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    require(url.starts_with("https://") || (plain_allowed && url.starts_with("http://")),
            "{} redirects to an address that is not HTTPS; check HF_ENDPOINT", options.endpoint);
    Exchange exchange(options, url, offset, sink);
    Response response = exchange.perform();
    url = exchange.redirect();
    if (url.empty() || (suffices && suffices(response))) return response;
  }
  fail("{} redirects more than {} times; check HF_ENDPOINT", options.endpoint, kMaxRedirects);
}

}  // namespace

std::string_view Response::header(std::string_view name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? std::string_view() : found->second;
}

Response http_get(const Options& options, const std::string& url, size_t offset, const BodySink& sink) {
  return follow(options, url, offset, sink, nullptr);
}

Response http_head(const Options& options, const std::string& url,
                   const std::function<bool(const Response&)>& suffices) {
  return follow(options, url, 0, nullptr, suffices);
}

}  // namespace bellows::hub
