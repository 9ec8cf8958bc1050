#include "checkpoint/checkpoint.h"

#include <nlohmann/json.hpp>

#include "base/error.h"

namespace bellows {

const Tensor* Checkpoint::find(std::string_view tensor) const {
  const auto found = tensors_.find(tensor);
  return found == tensors_.end() ? nullptr : &found->second;
}

Json Checkpoint::read_json(std::string_view file) const {
  const auto text = read_text(file);
  if (!text) return nullptr;
  const std::string source = name_ + "/" + std::string(file);
  Json json;
  try {
    json = parse_json(*text, source);
  } catch (const Error& error) {
    fail("{}; download it again", error.what());
  }
  require(json.is_object(), "{} does not hold a JSON object; download it again", source);
  return json;
}

}  // namespace bellows
