#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"

namespace bellows {

/// A field of a request's body, read as loosely as clients write it: null counts as absent, a number may be
/// quoted, 5.0 is an integer, and "yes" or 1 is true. A value that does not fit throws an ApiError that names
/// the field. The readers return nothing for an absent field.
class Field {
 public:
  /// `name` is a string literal, and `value` outlives the field.
  Field(std::string_view name, const Json& value);

  /// A member of this object. Those of an absent field are absent.
  Field operator[](std::string_view name) const;

  explicit operator bool() const { return value_ != nullptr; }
  /// This field, or `other` if this is absent.
  [[nodiscard]] Field or_else(const Field& other) const { return *this ? *this : other; }
  /// Only for a field that is present.
  [[nodiscard]] const Json& json() const { return *value_; }
  /// One of this list's or object's values, which must not be null.
  [[nodiscard]] Field item(const Json& value) const;

  [[nodiscard]] std::optional<bool> boolean() const;
  [[nodiscard]] std::optional<std::string> string(size_t max_bytes = std::string::npos) const;
  /// Finite, and within the bounds, which may be infinite.
  [[nodiscard]] std::optional<float> number(float low, float high) const;
  /// Above 0 and at most `high`.
  [[nodiscard]] std::optional<float> positive(float high) const;
  [[nodiscard]] std::optional<int> integer(int low, int high) const;
  /// At least `low`. What an int cannot hold becomes the largest that it can.
  [[nodiscard]] std::optional<int> count(int low) const;
  /// Any signed or unsigned 64-bit integer.
  [[nodiscard]] std::optional<uint64_t> bits() const;

  /// Throws "NAME must be `rule`."
  [[noreturn]] void reject(std::string_view rule) const;
  /// Throws for a feature that the server lacks.
  [[noreturn]] void refuse(std::string_view feature, std::string_view remedy) const;

 private:
  explicit Field(std::string_view name) : name_(name) {}

  std::string_view name_;
  const Json* value_ = nullptr;
};

}  // namespace bellows
