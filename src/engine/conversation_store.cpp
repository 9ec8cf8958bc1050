#include "engine/conversation_store.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

namespace bellows {
namespace {

// The chance that a point is resumed from, next to that of a conversation's latest prompt.
constexpr double kSharedChance = 0.5;
constexpr double kReplyChance = 0.5;
constexpr double kBypassedChance = 1.0 / 32;
constexpr double kEditChance = 1.0 / 8;
constexpr double kSessionFactor = 2;
/// Half of all edits are taken to lie within so many tokens of a conversation's end.
constexpr double kEditReach = 1024;

bool starts_with(PrefixKey key, PrefixKey prefix) {
  return prefix.size() <= key.size() && std::equal(prefix.begin(), prefix.end(), key.begin());
}

/// The chance of an edit that lies between `from` and `to` tokens before the end. It falls with the square of
/// the distance, so the points that are worth keeping lie geometrically further apart.
double edit_chance(int from, int to) {
  return kEditChance * (kEditReach / (kEditReach + from) - kEditReach / (kEditReach + to));
}

}  // namespace

int common_prefix(PrefixKey first, PrefixKey second) {
  return static_cast<int>(std::ranges::mismatch(first, second).in1 - first.begin());
}

ConversationStore::Match ConversationStore::longest_prefix(PrefixKey key) const {
  const Entry* entry = deepest(key);
  return entry != nullptr ? Match{entry->length(), entry->point} : Match{};
}

int ConversationStore::longest_shared(PrefixKey key) const {
  int longest = 0;
  for (auto entry = entries_.rbegin(); entry != entries_.rend() && (*entry)->length() > longest; ++entry) {
    if ((*entry)->label.kind != PointKind::Reply)
      longest = std::max(longest, common_prefix(key, (*entry)->key));
  }
  return longest;
}

void ConversationStore::count_request(PrefixKey resumed) {
  ++requests_;
  Entry* used = deepest(resumed);
  if (used == nullptr || used->key.size() != resumed.size()) return;
  used->last_request = requests_;
  if (used->label.kind == PointKind::Shared) return;
  used->label.kind = PointKind::Prompt;
  for (const auto& entry : entries_) {
    if (entry->parent == used) entry->bypassed = true;
  }
}

void ConversationStore::propose(PrefixKey key, PointLabel label) {
  auto added = std::make_unique<Entry>(Entry{
      .key = {key.begin(), key.end()}, .label = label, .last_request = requests_, .parent = deepest(key)});
  proposed_ = added.get();
  for (const auto& entry : entries_) {
    if (entry->parent == added->parent && starts_with(entry->key, key)) entry->parent = proposed_;
  }
  const auto place = std::ranges::upper_bound(entries_, added->length(), {}, &Entry::length);
  entries_.insert(place, std::move(added));
}

void ConversationStore::settle(Point point) {
  Entry& entry = *std::exchange(proposed_, nullptr);
  entry.point = std::move(point);
  if (!entry.point) erase(entry);
}

ConversationStore::Point ConversationStore::evict(const std::function<bool(const SavedPoint&)>& goes_last) {
  if (entries_.empty()) return nullptr;
  measure_descendants();
  Entry& least = **std::ranges::min_element(entries_, {}, [&](const auto& entry) {
    return std::pair(goes_last && entry->point && goes_last(*entry->point), worth(*entry));
  });
  if (&least == proposed_) return nullptr;
  Point point = std::move(least.point);
  erase(least);
  return point;
}

ConversationStore::Entry* ConversationStore::deepest(PrefixKey key) const {
  const auto found = std::ranges::find_if(entries_.rbegin(), entries_.rend(),
                                          [&](const auto& entry) { return starts_with(key, entry->key); });
  return found == entries_.rend() ? nullptr : found->get();
}

/// The tokens that would be read again without it, times the chance of that. Age counts only by its root: a
/// conversation 100 times as long as the requests beside it outlasts 10,000 of them.
double ConversationStore::worth(const Entry& entry) const {
  double chance = 1;
  if (entry.label.kind == PointKind::Shared) {
    chance = kSharedChance;
  } else if (entry.tip > 0) {
    chance = edit_chance(entry.tip - entry.next, entry.tip - entry.length());
  } else if (entry.label.kind == PointKind::Reply) {
    chance = entry.bypassed ? kBypassedChance : kReplyChance;
  }
  if (entry.label.in_session) chance *= kSessionFactor;
  const int saves = entry.length() - (entry.parent != nullptr ? entry.parent->length() : 0);
  return saves * chance / std::sqrt(static_cast<double>(1 + requests_ - entry.last_request));
}

void ConversationStore::measure_descendants() {
  for (const auto& entry : entries_) entry->next = entry->tip = 0;
  for (const auto& each : std::views::reverse(entries_)) {
    const Entry& entry = *each;
    const bool counts = entry.tip > 0 || entry.label.kind != PointKind::Reply;
    if (entry.parent == nullptr || !counts) continue;
    entry.parent->next = entry.length();
    entry.parent->tip = std::max({entry.parent->tip, entry.tip, entry.length()});
  }
}

void ConversationStore::erase(const Entry& entry) {
  for (const auto& other : entries_) {
    if (other->parent == &entry) other->parent = entry.parent;
  }
  entries_.erase(std::ranges::find(entries_, &entry, &std::unique_ptr<Entry>::get));
}

}  // namespace bellows
