#pragma once

#include <functional>

namespace bellows {

/// Runs a command and returns the process's exit status. A failure is thrown as Error.
using Command = std::function<int()>;

/// The command that the arguments name, bound to its options. For --help, --version or a usage error, prints
/// the text and returns a command that only gives the status.
///
/// A command NAME is a header cli/NAME.h with a plain struct NameOptions and run_name(const NameOptions&),
/// and a function in command_line.cpp that declares its flags. No other file sees the parser.
Command parse_command_line(int argc, const char* const* argv);

}  // namespace bellows
