#include "engine/point_keeper.h"

#include <algorithm>

#include "base/log.h"
#include "memory/point_rows.h"

namespace bellows {
namespace {

/// Bounds the time of a look-up where points are so small that memory does not.
constexpr int kMostPoints = 256;
/// A task waits for another to read a prefix only if that spares it so many tokens.
constexpr int kLongPrefix = 256;
/// A large model reads a token in the time that a fast disk takes for this much.
constexpr size_t kLoadBytesPerToken = kMiB / 2;

/// Returns null if `action` fails.
auto attempt(std::string_view what, auto action) -> decltype(action()) {
  try {
    return action();
  } catch (const DeviceLost&) {
    throw;
  } catch (const std::exception& error) {
    log_warning("Could not {} a conversation: {}", what, error.what());
    return nullptr;
  }
}

}  // namespace

PointKeeper::PointKeeper(DeviceModel& model, const ReuseOptions& options)
    : model_(model),
      enabled_(options.enabled && model.pool().host().size() > 0),
      archive_(enabled_ ? options.archive : nullptr) {}

bool PointKeeper::should_wait(Task& task, std::span<const std::unique_ptr<Task>> running) {
  if (!enabled_ || task.parked || !task.may_resume()) return false;
  const int saved = saved_positions(task);
  return awaits_running(task, saved, running) || awaits_archive(task, saved);
}

int PointKeeper::saved_positions(const Task& task) const {
  if (task.parked) return task.parked->position();
  return enabled_ && task.may_resume() ? store_.longest_prefix(task.reusable()).length : 0;
}

bool PointKeeper::awaits_running(const Task& task, int saved,
                                 std::span<const std::unique_ptr<Task>> running) {
  return std::ranges::any_of(running, [&](const auto& other) {
    const int position = other->sequence->position();
    if (position >= other->prompt_rows) return false;
    const int shared = common_prefix(task.reusable(), other->key(other->prompt_rows));
    return shared > position && shared - saved >= kLongPrefix && other->places.add_fork(shared) > position;
  });
}

bool PointKeeper::awaits_archive(Task& task, int saved) {
  if (archive_ == nullptr) return false;
  const PrefixKey prompt = task.reusable();
  if (load_ && std::ssize(load_key_) > saved && common_prefix(prompt, load_key_) == std::ssize(load_key_))
    return true;

  const int length = archive_->longest_prefix(task.key(task.archive_reach));
  if (length <= saved) return false;
  const CacheLayout& layout = model_.pool().layout();
  const int frames = PointRows::blank_frames(layout, length);
  if ((length - saved) * kLoadBytesPerToken < frames * layout.host_frame_bytes()) return false;
  if (load_) return true;

  task.archive_reach = length - 1;  // Should this one fail, a shorter one is next.
  load_key_.assign(prompt.begin(), prompt.begin() + length);
  call_archive([&] { load_ = archive_->load(load_key_); });
  return true;
}

void PointKeeper::start(Task& task) {
  if (task.parked) task.sequence = restore(std::move(task.parked));
  if (enabled_ && task.may_resume() && !task.sequence) resume(task);
  if (!task.sequence) task.sequence = std::make_unique<Sequence>(model_.pool());
  if (!task.cached_tokens) task.cached_tokens = task.sequence->position();
  if (task.sequence->position() <= task.question_begin) {
    task.focus.reply_begin = task.focus.recent_only ? task.question_begin : task.prompt_rows;
  }
  task.sequence->set_focus(task.focus);
  mark_question(task);
}

void PointKeeper::resume(Task& task) {
  const PrefixKey prompt = task.reusable();
  auto [length, point] = store_.longest_prefix(prompt);
  const int shared = store_.longest_shared(prompt);
  store_.count_request(prompt.first(length));
  if (point) task.sequence = restore(std::move(point));

  const CacheLayout& layout = model_.pool().layout();
  task.places =
      PointPlaces(task.hints, task.sequence ? length : 0, task.prompt_rows,
                  PointSpacing::for_bytes(layout.point_frames(task.prompt_rows) * layout.host_frame_bytes()));
  task.places.add_fork(shared);
}

void PointKeeper::after_step(Task& task) {
  const int position = task.sequence->position();
  mark_question(task);
  if (const auto kind = task.places.reach(position)) remember(task, position, *kind);
  if (task.before_question && position == task.prompt_rows && !task.over()) replay_question(task);
}

/// The same prompt can resume from no later point, so the store gets this one too.
void PointKeeper::mark_question(Task& task) {
  const int position = task.sequence->position();
  if (position != task.question_begin || position == task.focus.reply_begin) return;
  task.before_question = save(*task.sequence);
  if (!task.before_question) {
    task.forgo_replay();
  } else if (enabled_) {
    remember(task, position, PointKind::Prompt);
  }
}

/// A fact that only the reply's rows can see is often misread, since the question's rows prepare the answer.
void PointKeeper::replay_question(Task& task) {
  const Point point = std::move(task.before_question);
  model_.choose_view(*task.sequence);
  Relevance relevance = task.sequence->relevance();
  task.sequence.reset();
  task.sequence = restore(point);
  if (task.sequence) {
    task.focus.reply_begin = task.question_begin;
    task.sequence->set_relevance(std::move(relevance));
  } else {
    task.sequence = std::make_unique<Sequence>(model_.pool());
    task.question_begin = task.prompt_rows;
  }
  task.sequence->set_focus(task.focus);
}

void PointKeeper::park(Task& task) {
  task.parked = std::move(task.before_question);
  if (!task.parked && task.sequence->position() > 0) task.parked = save(*task.sequence);
  task.sequence.reset();
}

void PointKeeper::finish(Task& task) {
  if (!enabled_ || task.finish == FinishReason::Failed || !(task.sequence || task.parked)) return;
  const int position = task.sequence ? task.sequence->position() : task.parked->position();
  if (!task.places.worth_ending_at(position)) return;
  remember(task, position, position < task.prompt_rows ? PointKind::Prompt : PointKind::Reply);
}

void PointKeeper::remember(Task& task, int position, PointKind kind) {
  if (!task.images.keys_are_whole(position)) return;
  const PrefixKey key = task.key(position);
  Point point = enter(key, {.kind = kind, .in_session = task.hints.names_session}, [&] {
    if (task.before_question && position == task.question_begin) return task.before_question;
    return task.sequence ? save(*task.sequence) : task.parked;
  });
  if (point && archive_ != nullptr) call_archive([&] { archive_->keep(key, std::move(point)); });
  if (store_.size() > kMostPoints) drop_point();
}

PointKeeper::Point PointKeeper::enter(PrefixKey key, PointLabel label, const std::function<Point()>& make) {
  if (store_.longest_prefix(key).length == std::ssize(key)) return nullptr;
  store_.propose(key, label);
  Point point = make();
  store_.settle(point);
  return point;
}

bool PointKeeper::drop_point() {
  // The archive makes room at the cost of what it can bring back. By worth alone, a write could drop the very
  // conversation that it is to save.
  const Point point = store_.evict(
      [this](const SavedPoint& each) { return in_archive_call_ && archive_->has_yet_to_write(each); });
  if (point && archive_ != nullptr) archive_->abandon(*point);
  return point != nullptr;
}

bool PointKeeper::advance() {
  if (archive_ == nullptr) return false;
  bool busy = false;
  call_archive([&] { busy = archive_->advance(); });
  if (!load_ || !load_->done()) return busy;
  enter(load_key_, {}, [&] { return load_->point(); });
  load_.reset();
  return busy;
}

void PointKeeper::call_archive(const std::function<void()>& call) {
  in_archive_call_ = true;
  call();
  in_archive_call_ = false;
}

bool PointKeeper::make_host_room(int frames) {
  const HostFrames& host = model_.pool().host();
  if (frames > host.size()) return false;
  while (host.available() < frames) {
    if (!drop_point()) return false;
  }
  return true;
}

PointKeeper::Point PointKeeper::save(Sequence& sequence) {
  if (!make_host_room(model_.pool().layout().copied_frames(sequence.position()))) return nullptr;
  return attempt("save", [&] { return model_.save(sequence); });
}

std::unique_ptr<Sequence> PointKeeper::restore(Point point) {
  return attempt("restore", [&] { return model_.restore(std::move(point)); });
}

}  // namespace bellows
