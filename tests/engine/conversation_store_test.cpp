#include "engine/conversation_store.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <random>

#include "engine/point_places.h"

namespace bellows::test {
namespace {

using Key = std::vector<Token>;

/// The first `length` tokens of a text that starts like no other.
Key text(int name, int length) {
  Key key(length);
  std::iota(key.begin(), key.end(), name * 1'000'000);
  return key;
}

/// A store with room for so many points. It never looks inside one, so any address will do.
class BoundedStore {
 public:
  explicit BoundedStore(int room) : room_(room) {}

  void save(const Key& key, PointLabel label = {}) {
    if (keys.contains(key)) return;
    store.propose(key, label);
    if (std::ssize(keys) == room_ && !evict()) return store.settle(nullptr);
    const auto owner = std::make_shared<char>();
    keys[key] =
        ConversationStore::Point(owner, static_cast<const SavedPoint*>(static_cast<void*>(owner.get())));
    store.settle(keys[key]);
  }

  bool evict() {
    const ConversationStore::Point point = store.evict();
    EXPECT_EQ(std::erase_if(keys, [&](const auto& each) { return each.second == point; }), point ? 1 : 0);
    return point != nullptr;
  }

  /// A request whose reply is never sent back. Returns how much of its prompt was saved.
  int ask(const Key& prompt, bool in_session = false) {
    const int saved = store.longest_prefix(prompt).length;
    store.count_request(PrefixKey(prompt).first(saved));
    save(prompt, {.in_session = in_session});
    Key with_reply = prompt;
    with_reply.resize(prompt.size() + 200, -1);
    save(with_reply, {.kind = PointKind::Reply, .in_session = in_session});
    return saved;
  }

  ConversationStore store;
  std::map<Key, ConversationStore::Point> keys;

 private:
  int room_;
};

TEST(ConversationStore, AgreesWithAPlainListThroughRandomOperations) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    BoundedStore bounded(2 + static_cast<int>(seed));
    std::vector<Key> texts{{}};
    for (int turn = 0; turn < 200; ++turn) {
      Key key = texts[random() % texts.size()];
      if (random() % 3 == 0) key.resize(random() % (key.size() + 1));
      for (auto more = 1 + random() % 4; more > 0; --more) key.push_back(static_cast<Token>(random() % 2));
      texts.push_back(key);

      ConversationStore::Match expected;
      for (const auto& [saved, point] : bounded.keys) {
        if (common_prefix(key, saved) == std::ssize(saved))
          expected = {static_cast<int>(saved.size()), point};
      }
      const ConversationStore::Match found = bounded.store.longest_prefix(key);
      ASSERT_EQ(found.length, expected.length) << "seed " << seed << ", turn " << turn;
      ASSERT_EQ(found.point, expected.point);

      bounded.store.count_request(PrefixKey(key).first(found.length));
      bounded.save(key, {.kind = static_cast<PointKind>(random() % 3), .in_session = random() % 2 == 0});
      if (random() % 5 == 0) bounded.evict();
      ASSERT_EQ(bounded.store.size(), bounded.keys.size());
    }
    while (bounded.evict()) continue;
    EXPECT_TRUE(bounded.keys.empty());
  }
}

TEST(ConversationStore, SideRequestsDoNotPushOutALongConversation) {
  for (const int room : {1, 2, 5}) {
    BoundedStore bounded(room);
    bounded.ask(text(0, 54'000));
    for (int side = 1; side <= 1000; ++side) bounded.ask(text(side, 300), true);
    EXPECT_EQ(bounded.ask(text(0, 54'300)), 54'000) << room;
  }
}

TEST(ConversationStore, AConversationInUseOutlastsALongerOneThatWasLeft) {
  BoundedStore bounded(1);
  bounded.ask(text(1, 20'000));
  int saved = 0;
  for (int turn = 0; turn < 20; ++turn) saved = bounded.ask(text(2, 5'000 + 300 * turn));
  EXPECT_GT(saved, 9'000);
}

TEST(ConversationStore, AgentsThatTakeTurnsAllKeepARecentPoint) {
  constexpr int kAgents = 5;
  BoundedStore bounded(kAgents);
  for (int length = 20'000; length < 50'000; length += 1000) {
    for (int agent = 0; agent < kAgents; ++agent) {
      const int saved = bounded.ask(text(agent, length));
      if (length > 20'000) {
        ASSERT_GE(saved, length - 6000) << "agent " << agent;
      }
    }
  }
}

TEST(ConversationStore, OlderPointsOfAConversationLieFurtherApart) {
  BoundedStore bounded(8);
  constexpr int kEnd = 32'000;
  for (int length = 1000; length <= kEnd; length += 1000) bounded.ask(text(0, length));
  // However far back an edit lies, what is read again stays in proportion.
  for (int back = 1000; back <= kEnd / 4; back *= 2) {
    EXPECT_GE(bounded.store.longest_prefix(text(0, kEnd - back)).length, kEnd - 4 * back) << back;
  }
}

TEST(ConversationStore, ANamedSessionWinsATie) {
  for (const int named : {1, 2}) {
    BoundedStore bounded(2);
    for (const int name : {1, 2}) bounded.save(text(name, 100), {.in_session = name == named});
    bounded.evict();
    EXPECT_TRUE(bounded.keys.contains(text(named, 100)));
  }
}

std::vector<int> all_of(PointPlaces places) {
  std::vector<int> positions;
  while (const std::optional<int> next = places.next()) places.reach(positions.emplace_back(*next));
  return positions;
}

TEST(PointPlaces, ALargeModelSkipsPointsThatSaveLittle) {
  const PointSpacing large = PointSpacing::for_bytes(440 * kMiB);
  const ReuseHints hints{.system_end = 20, .last_message = 53'000};
  EXPECT_EQ(all_of({hints, 0, 54'000, large}), (std::vector{53'000, 54'000}));
  EXPECT_EQ(all_of({hints, 52'800, 54'000, large}), (std::vector{54'000}));
  EXPECT_EQ(all_of({hints, 53'950, 54'000, large}), (std::vector<int>{}));
  EXPECT_EQ(all_of({hints, 0, 54'000, PointSpacing::for_bytes(kMiB)}), (std::vector{20, 53'000, 54'000}));
}

TEST(PointPlaces, HintsOutOfOrderOrRangeAreIgnored) {
  EXPECT_EQ(all_of({{.system_end = 500, .last_message = 60, .rewritten_from = -3}, 0, 100, {}}),
            (std::vector{60, 100}));
}

}  // namespace
}  // namespace bellows::test
