#pragma once

#include <string_view>

#include "base/json.h"

namespace bellows {

/// The member `key`, or null if there is none or `object` is not an object.
const Json& field(const Json& object, std::string_view key);

/// The text of a string, and "" for any other value.
std::string_view text_of(const Json& value);

}  // namespace bellows
