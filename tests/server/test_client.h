#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/file_descriptor.h"

namespace bellows::test {

struct Received {
  int status = 0;
  std::string head;
  std::string body;  // without chunk framing

  /// The data of each server-sent event.
  [[nodiscard]] std::vector<std::string> events() const;
};

/// A client that sends exactly the bytes it is given. A read that waits too long, or meets the end, throws.
class TestClient {
 public:
  explicit TestClient(uint16_t port);

  void send(std::string_view bytes);
  void post(std::string_view path, std::string_view json);
  Received get(std::string_view path);

  Received receive_head();
  Received receive();
  /// Everything up to and including `marker`.
  std::string read_through(std::string_view marker);
  /// Everything until the server closes.
  std::string read_to_end();

 private:
  bool read_more();
  std::string read_bytes(size_t count);

  FileDescriptor socket_;
  std::string unread_;
};

/// Whether `condition` comes to hold within some seconds.
bool eventually(const std::function<bool()>& condition);

}  // namespace bellows::test
