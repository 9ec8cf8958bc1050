#include "base/json.h"

#include <nlohmann/json.hpp>

#include <charconv>
#include <optional>
#include <unordered_map>

#include "base/error.h"
#include "base/mapped_file.h"

namespace bellows {
namespace {

/// Builds the tree from parser events. The library's own builder searches an ordered object for each new key,
/// which takes minutes on a vocabulary.
class TreeBuilder {
 public:
  explicit TreeBuilder(std::string_view source) : source_(source) {}

  Json take() { return std::move(root_); }

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  static bool binary(Json::binary_t& /*value*/) { return false; }
  bool start_object(size_t /*size*/) { return open(); }
  bool start_array(size_t /*size*/) { return open(); }

  bool number_float(double value, const std::string& text) {
    const bool is_integer = text.find_first_not_of("-0123456789") == std::string::npos;
    return is_integer ? add(Json::binary({text.begin(), text.end()})) : add(value);
  }

  bool key(std::string& name) {
    open_.back().keys.push_back(std::move(name));
    return true;
  }

  bool end_array() {
    Json array(std::move(open_.back().values));
    open_.pop_back();
    return add(std::move(array));
  }

  bool end_object() {
    auto& [keys, values] = open_.back();
    Json object = Json::object();
    auto& members = static_cast<Json::object_t::Container&>(object.get_ref<Json::object_t&>());
    members.reserve(keys.size());
    std::unordered_map<std::string_view, size_t> places;
    for (size_t i = 0; i < keys.size(); ++i) {
      const auto [place, is_new] = places.try_emplace(keys[i], members.size());
      if (is_new) members.emplace_back(keys[i], nullptr);
      members[place->second].second = std::move(values[i]);
    }
    open_.pop_back();
    return add(std::move(object));
  }

  [[noreturn]] bool parse_error(size_t byte, const std::string& /*token*/, const std::exception& /*error*/) {
    fail("{} is not valid JSON (at byte {})", source_, byte);
  }

 private:
  struct Container {
    std::vector<std::string> keys;
    Json::array_t values;
  };

  bool open() {
    require(open_.size() < kMaxJsonDepth, "{} nests deeper than {} levels", source_, kMaxJsonDepth);
    open_.emplace_back();
    return true;
  }

  bool add(Json value) {
    if (open_.empty()) {
      root_ = std::move(value);
    } else {
      open_.back().values.push_back(std::move(value));
    }
    return true;
  }

  std::string_view source_;
  std::vector<Container> open_;
  Json root_;
};

/// The UTF-16 unit of the \u escape at `at`, or 0 if there is none.
unsigned escaped_unit(std::string_view text, size_t at) {
  unsigned unit = 0;
  if (at + 6 > text.size() || text.substr(at, 2) != "\\u") return 0;
  const std::string_view digits = text.substr(at + 2, 4);
  return std::from_chars(digits.begin(), digits.end(), unit, 16).ptr == digits.end() ? unit : 0;
}

/// A copy with U+FFFD for each half of a surrogate pair that lacks the other, or nothing if there is none.
/// JavaScript clients send those after cutting a text, and again in every later turn.
std::optional<std::string> mend_surrogates(std::string_view text) {
  std::optional<std::string> mended;
  for (size_t at = text.find('\\'); at != std::string_view::npos; at = text.find('\\', at + 2)) {
    const unsigned unit = escaped_unit(text, at);
    if ((unit & 0xf800) != 0xd800) continue;
    if (unit < 0xdc00 && (escaped_unit(text, at + 6) & 0xfc00) == 0xdc00) {
      at += 6;
      continue;
    }
    if (!mended) mended.emplace(text);
    mended->replace(at + 2, 4, "fffd");
  }
  return mended;
}

}  // namespace

Json parse_json(std::string_view text, std::string_view source) {
  TreeBuilder builder(source);
  const std::optional<std::string> mended = mend_surrogates(text);
  Json::sax_parse(mended ? std::string_view(*mended) : text, &builder);
  return builder.take();
}

Json read_json_file(const std::filesystem::path& path) {
  return parse_json(MappedFile(path).text(), path.string());
}

bool is_big_integer(const Json& value) { return value.is_binary(); }

std::string big_integer_text(const Json& value) {
  return {value.get_binary().begin(), value.get_binary().end()};
}

}  // namespace bellows
