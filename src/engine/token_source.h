#pragma once

#include <atomic>
#include <memory>

#include "engine/request.h"

namespace bellows {

/// A submitted request. Destroying it cancels the request within one step; an event of that step may still
/// arrive, so a sink owns whatever it touches.
class Ticket {
 public:
  Ticket() = default;
  explicit Ticket(std::shared_ptr<std::atomic<bool>> cancelled) : cancelled_(std::move(cancelled)) {}
  Ticket(Ticket&&) noexcept = default;
  Ticket& operator=(Ticket&& other) noexcept {
    std::swap(cancelled_, other.cancelled_);
    return *this;
  }
  ~Ticket() { cancel(); }

  void cancel() {
    if (cancelled_) *cancelled_ = true;
  }

 private:
  std::shared_ptr<std::atomic<bool>> cancelled_;
};

/// The engine as its clients see it. Safe from any thread.
class TokenSource {
 public:
  virtual ~TokenSource() = default;

  /// Queues the request. Throws Error, before any event, if it can never run.
  [[nodiscard]] virtual Ticket submit(GenerationRequest request, TokenSink sink) = 0;

  /// The most tokens that a prompt and its reply may have together.
  [[nodiscard]] virtual int context() const = 0;
  /// Token ids are below this.
  [[nodiscard]] virtual int vocabulary() const = 0;
  /// False for good once the device is lost.
  [[nodiscard]] virtual bool healthy() const = 0;
};

}  // namespace bellows
