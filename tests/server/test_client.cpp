#include "server/test_client.h"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <sys/socket.h>

#include <array>
#include <thread>

#include "base/error.h"
#include "base/units.h"

namespace bellows::test {
namespace {

constexpr int kTimeoutSeconds = 30;

}  // namespace

std::vector<std::string> Received::events() const {
  constexpr std::string_view kData = "data: ";
  std::vector<std::string> found;
  for (std::string_view rest = body; !rest.empty();) {
    const size_t end = rest.find("\n\n");
    require(end != std::string_view::npos, "An event has no end: {}", rest);
    if (rest.starts_with(kData)) found.emplace_back(rest.substr(kData.size(), end - kData.size()));
    rest.remove_prefix(end + 2);
  }
  return found;
}

TestClient::TestClient(uint16_t port) : socket_(::socket(AF_INET, SOCK_STREAM, 0)) {
  const timeval timeout{.tv_sec = kTimeoutSeconds};
  ::setsockopt(socket_.get(), SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
  const sockaddr_in address{
      .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  if (::connect(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    fail("Cannot connect: {}", errno_message());
  }
}

void TestClient::send(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t sent = ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0) fail("Cannot send: {}", errno_message());
    bytes.remove_prefix(sent);
  }
}

void TestClient::post(std::string_view path, std::string_view json) {
  send(fmt::format("POST {} HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{}", path,
                   json.size(), json));
}

Received TestClient::get(std::string_view path) {
  send(fmt::format("GET {} HTTP/1.1\r\n\r\n", path));
  return receive();
}

Received TestClient::receive_head() {
  Received received{.head = read_through("\r\n\r\n")};
  require(received.head.starts_with("HTTP/1.1 "), "Not a response: {}", received.head);
  received.status = std::stoi(received.head.substr(received.head.find(' ')));
  return received;
}

Received TestClient::receive() {
  constexpr std::string_view kLength = "Content-Length: ";
  Received received = receive_head();
  if (const size_t at = received.head.find(kLength); at != std::string::npos) {
    received.body = read_bytes(std::stoul(received.head.substr(at + kLength.size())));
    return received;
  }
  for (size_t size = 1; size > 0;) {
    size = std::stoul(read_through("\r\n"), nullptr, 16);
    received.body += read_bytes(size);
    require(read_bytes(2) == "\r\n", "A chunk is longer than it says");
  }
  return received;
}

std::string TestClient::read_through(std::string_view marker) {
  while (unread_.find(marker) == std::string::npos) require(read_more(), "Closed after: {}", unread_);
  return read_bytes(unread_.find(marker) + marker.size());
}

std::string TestClient::read_to_end() {
  while (read_more()) {
  }
  return std::exchange(unread_, {});
}

bool TestClient::read_more() {
  std::array<char, 16384> buffer{};
  const ssize_t count = ::recv(socket_.get(), buffer.data(), buffer.size(), 0);
  if (count < 0 && errno != ECONNRESET) fail("Cannot read: {}", errno_message());
  if (count > 0) unread_.append(buffer.data(), count);
  return count > 0;
}

std::string TestClient::read_bytes(size_t count) {
  while (unread_.size() < count) require(read_more(), "Closed after: {}", unread_);
  std::string bytes = unread_.substr(0, count);
  unread_.erase(0, count);
  return bytes;
}

bool eventually(const std::function<bool()>& condition) {
  for (const Stopwatch watch; watch.seconds() < kTimeoutSeconds;) {
    if (condition()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return false;
}

}  // namespace bellows::test
