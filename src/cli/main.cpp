#include <cstdio>
#include <exception>
#include <new>

#include "base/log.h"
#include "cli/command_line.h"

namespace {

int report(std::string_view message) {
  std::fputs(("bellows: " + bellows::escape_controls(message) + "\n").c_str(), stderr);
  return 1;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return bellows::parse_command_line(argc, argv)();
  } catch (const std::bad_alloc&) {
    return report("out of host memory: close other programs, or pass a smaller --ctx");
  } catch (const std::exception& error) {
    return report(error.what());
  }
}
