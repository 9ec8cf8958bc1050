#include "text/output_parser.h"

#include <algorithm>
#include <utility>

#include "text/call_reader.h"
#include "text/detokenizer.h"
#include "text/stop_matcher.h"
#include "text/unicode.h"

namespace bellows {

/// Markers count only as tokens. The same characters spelled out in ordinary tokens are text.
class OutputParser::State {
 public:
  State(const TextModel& model, const Prompt& prompt, OutputOptions options)
      : tokenizer_(model.tokenizer()),
        format_(prompt.is_chat ? model.format() : ChatFormat()),
        tools_(prompt.tools),
        options_(std::move(options)),
        detokenizer_(tokenizer_, options_.skip_special_tokens && tools_.empty()),
        stops_(options_.stop_strings, options_.keep_stop),
        in_reasoning_(prompt.starts_in_reasoning) {
    if (tools_.empty()) format_.call.reset();
  }

  [[nodiscard]] const ReplySummary& summary() const { return summary_; }
  std::vector<ChatEvent> take_events() { return std::exchange(events_, {}); }

  void feed(Token token) {
    if (is_finished_) return;
    ++summary_.tokens;
    if (in_reasoning_) ++summary_.reasoning_tokens;
    const bool is_stop = std::ranges::count(options_.stop_tokens, token) > 0;
    if (!is_stop || options_.keep_stop) read(token);
    if (is_stop) summary_.stop_token = token;
    if (is_stop || stops_.match()) finish();
  }

  void finish() {
    if (std::exchange(is_finished_, true)) return;
    read_text(detokenizer_.flush());
    close_call(Closer::EndOfReply);
    emit(ChatEvent::Kind::Content, stops_.flush());
    summary_.stop_string = stops_.match();
    if (summary_.stop_token || summary_.stop_string)
      summary_.end = calls_ > 0 ? ReplyEnd::ToolCalls : ReplyEnd::Stop;
  }

 private:
  enum class Closer : uint8_t { CallMarker, EndOfReasoning, EndOfReply };

  /// What has followed a call's opening token.
  struct OpenCall {
    std::unique_ptr<CallReader> reader;
    std::string text;               // as written, for as long as it may turn out not to be a call
    std::vector<ChatEvent> events;  // not yet passed on
  };

  void read(Token token) {
    if (!is_marker(token)) return read_text(detokenizer_.feed(token));
    read_text(detokenizer_.flush());
    const std::string_view spelling = tokenizer_.bytes(token);
    if (call_ && call_->reader->is_inside_value()) return read_text(spelling);

    if (format_.call && token == format_.call->open) {
      close_call(Closer::CallMarker);
      call_ = OpenCall{
          format_.call_syntax == CallSyntax::Tags ? make_tag_call_reader(tools_) : make_json_call_reader(),
          std::string(spelling)};
    } else if (format_.call && token == format_.call->close) {
      if (!close_call(Closer::CallMarker)) read_text(spelling);
    } else {
      close_call(Closer::EndOfReasoning);
      if (!options_.separate_reasoning) emit(ChatEvent::Kind::Content, std::string(spelling));
      in_reasoning_ = !in_reasoning_;
      if (in_reasoning_) ++summary_.reasoning_tokens;
    }
  }

  /// A model may open its reasoning itself, but only with its first token.
  [[nodiscard]] bool is_marker(Token token) const {
    if (format_.call && (token == format_.call->open || token == format_.call->close)) return true;
    if (!format_.reasoning) return false;
    return in_reasoning_ ? token == format_.reasoning->close
                         : token == format_.reasoning->open && summary_.tokens == 1;
  }

  void read_text(std::string_view text) {
    if (!call_) return read_prose(text);
    call_->reader->feed(text, call_->events);
    // In the reasoning, the model may only be musing about a call, so there it is held until it is known to
    // be whole.
    if (call_->reader->verdict() == CallReader::Verdict::Call && !in_reasoning_) return pass_on_call();
    call_->text += text;
    if (call_->reader->verdict() == CallReader::Verdict::NotACall) reject_call();
  }

  void read_prose(std::string_view text) {
    if (in_reasoning_) {
      if (follows_call_) text = trim_left(text);
      follows_call_ &= text.empty();
      emit(options_.separate_reasoning ? ChatEvent::Kind::Reasoning : ChatEvent::Kind::Content,
           std::string(text));
    } else if (!answer_has_call_) {
      emit(ChatEvent::Kind::Content, stops_.feed(text));
    }
  }

  /// Whether there was a call to close. The bare start of one at the reply's end is dropped.
  bool close_call(Closer closer) {
    if (!call_) return false;
    CallReader& reader = *call_->reader;
    reader.close(call_->events);
    const bool is_call = reader.verdict() == CallReader::Verdict::Call &&
                         (closer != Closer::EndOfReasoning || reader.is_complete());
    if (is_call) {
      pass_on_call();
    } else if (closer != Closer::EndOfReply || reader.verdict() == CallReader::Verdict::NotACall) {
      reject_call();
    }
    call_.reset();
    return is_call;
  }

  void reject_call() {
    const std::string text = std::move(call_->text);
    call_.reset();
    read_prose(text);
  }

  void pass_on_call() {
    emit(ChatEvent::Kind::Content, stops_.flush());
    (in_reasoning_ ? follows_call_ : answer_has_call_) = true;
    for (ChatEvent& event : std::exchange(call_->events, {})) {
      if (event.kind == ChatEvent::Kind::CallStart) ++calls_;
      event.call = calls_ - 1;
      add_event(events_, std::move(event));
    }
  }

  void emit(ChatEvent::Kind kind, std::string text) { add_event(events_, {kind, std::move(text)}); }

  const Tokenizer& tokenizer_;
  ChatFormat format_;  // without the markers that mean nothing in this reply
  std::vector<Tool> tools_;
  OutputOptions options_;
  Detokenizer detokenizer_;
  StopMatcher stops_;

  bool in_reasoning_;
  std::optional<OpenCall> call_;
  int calls_ = 0;
  bool follows_call_ = false;     // in the reasoning: the white space after a call is dropped
  bool answer_has_call_ = false;  // the answer is what precedes its first call
  bool is_finished_ = false;
  std::vector<ChatEvent> events_;
  ReplySummary summary_;
};

OutputParser::OutputParser(const TextModel& model, const Prompt& prompt, OutputOptions options)
    : state_(std::make_unique<State>(model, prompt, std::move(options))) {}
OutputParser::OutputParser(OutputParser&&) noexcept = default;
OutputParser& OutputParser::operator=(OutputParser&&) noexcept = default;
OutputParser::~OutputParser() = default;

std::vector<ChatEvent> OutputParser::feed(std::span<const Token> tokens) {
  for (const Token token : tokens) state_->feed(token);
  return state_->take_events();
}

std::vector<ChatEvent> OutputParser::finish() {
  state_->finish();
  return state_->take_events();
}

const ReplySummary& OutputParser::summary() const { return state_->summary(); }

}  // namespace bellows
