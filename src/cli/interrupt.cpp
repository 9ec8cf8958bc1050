#include "cli/interrupt.h"

#include <semaphore.h>

namespace bellows {
namespace {

sem_t signalled;  // a handler has no other way to reach its owner

void post(int /*signal*/) { ::sem_post(&signalled); }

}  // namespace

Interrupt::Interrupt(std::initializer_list<int> signals) {
  ::sem_init(&signalled, 0, 0);
  relay_ = std::jthread([this] {
    while (::sem_wait(&signalled) != 0) {
    }
    source_.request_stop();
  });
  struct sigaction action{};
  action.sa_handler = post;
  action.sa_flags = SA_RESETHAND;
  for (const int signal : signals)
    ::sigaction(signal, &action, &previous_.emplace_back(signal, action).second);
}

Interrupt::~Interrupt() {
  for (const auto& [signal, action] : previous_) ::sigaction(signal, &action, nullptr);
  ::sem_post(&signalled);
  relay_.join();
  ::sem_destroy(&signalled);
}

}  // namespace bellows
