#include "server/field.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>

#include "server/api_error.h"

namespace bellows {
namespace {

template <typename Number>
std::optional<Number> parse(std::string_view text) {
  Number value{};
  const auto [end, error] =
      std::from_chars(std::to_address(text.begin()), std::to_address(text.end()), value);
  if (error != std::errc() || end != std::to_address(text.end())) return std::nullopt;
  return value;
}

std::optional<double> as_real(const Json& value) {
  std::optional<double> real;
  if (value.is_number()) real = value.get<double>();
  if (value.is_string()) real = parse<double>(value.get_ref<const std::string&>());
  return real && std::isfinite(*real) ? real : std::nullopt;
}

std::optional<double> as_whole(const Json& value) {
  const std::optional<double> real = as_real(value);
  return real && std::trunc(*real) == *real ? real : std::nullopt;
}

std::optional<float> as_float(const Json& value) {
  const std::optional<double> real = as_real(value);
  if (!real || std::abs(*real) > std::numeric_limits<float>::max()) return std::nullopt;
  return static_cast<float>(*real);
}

}  // namespace

Field::Field(std::string_view name, const Json& value)
    : name_(name), value_(value.is_null() ? nullptr : &value) {}

Field Field::operator[](std::string_view name) const {
  if (!*this) return Field(name);
  if (!value_->is_object()) reject("a JSON object");
  const auto member = value_->find(name);
  return member == value_->end() ? Field(name) : Field(name, *member);
}

Field Field::item(const Json& value) const {
  if (value.is_null()) reject("free of nulls");
  return {name_, value};
}

std::optional<bool> Field::boolean() const {
  if (!*this) return std::nullopt;
  if (value_->is_boolean()) return value_->get<bool>();
  if (const std::optional<double> number = as_real(*value_); number == 0 || number == 1) return number == 1;
  if (value_->is_string()) {
    auto word = value_->get<std::string>();
    for (char& c : word) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
    if (word == "true" || word == "yes" || word == "on") return true;
    if (word == "false" || word == "no" || word == "off") return false;
  }
  reject("true or false");
}

std::optional<std::string> Field::string(size_t max_bytes) const {
  if (!*this) return std::nullopt;
  if (!value_->is_string()) reject("a string");
  const auto& text = value_->get_ref<const std::string&>();
  if (text.size() > max_bytes) reject(fmt::format("at most {} bytes long", max_bytes));
  return text;
}

std::optional<float> Field::number(float low, float high) const {
  if (!*this) return std::nullopt;
  const std::optional<float> value = as_float(*value_);
  if (value && *value >= low && *value <= high) return value;
  if (std::isfinite(high)) reject(fmt::format("a number from {} to {}", low, high));
  reject(std::isfinite(low) ? fmt::format("a finite number, {} or more", low) : "a finite number");
}

std::optional<float> Field::positive(float high) const {
  if (!*this) return std::nullopt;
  const std::optional<float> value = as_float(*value_);
  if (!value || *value <= 0 || *value > high) reject(fmt::format("a number above 0 and at most {}", high));
  return value;
}

std::optional<int> Field::integer(int low, int high) const {
  if (!*this) return std::nullopt;
  const std::optional<double> value = as_whole(*value_);
  if (!value || *value < low || *value > high) reject(fmt::format("an integer from {} to {}", low, high));
  return static_cast<int>(*value);
}

std::optional<int> Field::count(int low) const {
  if (!*this) return std::nullopt;
  const std::optional<double> value = as_whole(*value_);
  if (!value || *value < low) reject(fmt::format("an integer, {} or more", low));
  return static_cast<int>(std::min<double>(*value, std::numeric_limits<int>::max()));
}

std::optional<uint64_t> Field::bits() const {
  if (!*this) return std::nullopt;
  if (value_->is_number_integer()) return value_->get<uint64_t>();
  if (value_->is_string()) {
    const auto& text = value_->get_ref<const std::string&>();
    if (const auto value = parse<uint64_t>(text)) return value;
    if (const auto value = parse<int64_t>(text)) return static_cast<uint64_t>(*value);
  }
  const std::optional<double> value = as_whole(*value_);
  if (!value || std::abs(*value) >= 0x1p63) reject("an integer that fits in 64 bits");
  return static_cast<uint64_t>(static_cast<int64_t>(*value));
}

void Field::reject(std::string_view rule) const {
  throw ApiError({.field = name_}, fmt::format("{} must be {}.", name_, rule));
}

void Field::refuse(std::string_view feature, std::string_view remedy) const {
  throw ApiError({.field = name_, .code = "unsupported_parameter"},
                 fmt::format("This server does not support {}. {}.", feature, remedy));
}

}  // namespace bellows
