#include "text/json_fields.h"

#include <nlohmann/json.hpp>

namespace bellows {

const Json& field(const Json& object, std::string_view key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

std::string_view text_of(const Json& value) {
  return value.is_string() ? value.get_ref<const std::string&>() : std::string_view();
}

}  // namespace bellows
