#include <nlohmann/json.hpp>

#include "text/call_reader.h"
#include "text/jinja/printing.h"
#include "text/json_completer.h"
#include "text/json_fields.h"
#include "text/unicode.h"

namespace bellows {
namespace {

/// Streams the arguments if the name comes first, as the models are taught. Otherwise it waits for the call's
/// end.
class JsonCallReader final : public CallReader {
 public:
  void feed(std::string_view text, std::vector<ChatEvent>& events) override {
    std::string arguments;
    for (const char c : text) {
      if (verdict_ == Verdict::Undecided) read_head(c, events);
      if (verdict_ == Verdict::Call) arguments_.feed(c, arguments);
    }
    add_event(events, {ChatEvent::Kind::Arguments, std::move(arguments)});
  }

  void close(std::vector<ChatEvent>& events) override {
    if (verdict_ == Verdict::Call)
      return add_event(events, {ChatEvent::Kind::Arguments, arguments_.closing()});
    if (head_.empty() || whole_.in_string()) return;
    const Json call = read_so_far();
    if (!start_call(call, events)) {
      if (whole_.is_complete()) verdict_ = Verdict::NotACall;
      return;
    }
    const Json& arguments = field(call, "arguments");
    add_event(events, {ChatEvent::Kind::Arguments,
                       complete_json_object(arguments.is_object()
                                                ? jinja::to_json(jinja::Value::from_json(arguments)).text()
                                                : std::string(text_of(arguments)))});
  }

  [[nodiscard]] Verdict verdict() const override { return verdict_; }
  [[nodiscard]] bool is_inside_value() const override { return whole_.in_string() || arguments_.in_string(); }
  [[nodiscard]] bool is_complete() const override { return whole_.is_complete() || arguments_.is_complete(); }

 private:
  void read_head(char c, std::vector<ChatEvent>& events) {
    whole_.feed(c, head_);
    if (head_.empty() && !trim({&c, 1}).empty()) verdict_ = Verdict::NotACall;
    if (c == '{' && whole_.depth() == 2 && !has_tried_ && head_.ends_with(R"("arguments": {)")) {
      has_tried_ = true;
      start_call(read_so_far(), events);
    }
  }

  [[nodiscard]] Json read_so_far() const { return parse_json(head_ + whole_.closing(), "a call"); }

  bool start_call(const Json& call, std::vector<ChatEvent>& events) {
    const std::string_view name = text_of(field(call, "name"));
    if (name.empty()) return false;
    add_event(events, {ChatEvent::Kind::CallStart, std::string(name)});
    verdict_ = Verdict::Call;
    return true;
  }

  Verdict verdict_ = Verdict::Undecided;
  JsonCompleter whole_;
  std::string head_;  // what whole_ has passed on
  bool has_tried_ = false;
  JsonCompleter arguments_;
};

}  // namespace

std::unique_ptr<CallReader> make_json_call_reader() { return std::make_unique<JsonCallReader>(); }

}  // namespace bellows
