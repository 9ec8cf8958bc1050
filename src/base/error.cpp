#include "base/error.h"

#include <fmt/format.h>

namespace bellows {

void throw_error(fmt::string_view format, fmt::format_args args) { throw Error(fmt::vformat(format, args)); }

}  // namespace bellows
