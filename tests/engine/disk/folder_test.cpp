// What gets written, what gets removed, and what is left alone.

#include <sys/resource.h>
#include <sys/stat.h>

#include <fstream>
#include <optional>
#include <utility>

#include "engine/disk/sessions.h"

namespace bellows::test {
namespace {

class SessionFolder : public testing::Test {
 protected:
  Point conversation(unsigned seed) { return point_of(model, random_tokens(60, kVocabulary, seed)); }
  size_t bytes_of(const Point& point) {
    const TemporaryFolder other;
    Sessions(model, other.path()).save(point);
    return bytes_in(other.path());
  }

  LoadedModel model = tiny_model("cpu", 4300);
  TemporaryFolder temporary;
  fs::path path = temporary.path() / "made" / "sessions";
};

TEST_F(SessionFolder, AFollowUpWritesOnlyItsNewRows) {
  const auto turns = points_of(model, random_tokens(4240, kVocabulary, 1), {4200, 4240});
  Sessions(model, path).save(turns[0]);
  const auto history = files_in(path, ".rows");
  const size_t history_bytes = bytes_in(path, ".rows");
  EXPECT_EQ(history.size(), 2);

  Sessions sessions(model, path);
  sessions.save(turns[1]);
  EXPECT_EQ(files_in(path, ".rows").size(), 3);
  EXPECT_NEAR(bytes_in(path, ".rows") - history_bytes, history_bytes * 40.0 / 4200, 400);
  EXPECT_TRUE(rows_of(sessions.load(turns[1]->tokens())) == rows_of(turns[1]));
}

TEST_F(SessionFolder, BranchesShareWhatTheyHaveInCommon) {
  const Tokens text = random_tokens(200, kVocabulary, 2);
  Tokens edited = text;
  ++edited[171];
  Tokens unrelated = text;
  ++unrelated[5];
  Sessions sessions(model, path);
  const auto new_rows = [&](const Point& point) {
    const size_t before = bytes_in(path, ".rows");
    sessions.save(point);
    EXPECT_TRUE(rows_of(sessions.load(point->tokens())) == rows_of(point));
    return bytes_in(path, ".rows") - before;
  };

  const size_t whole = new_rows(point_of(model, text));
  EXPECT_EQ(new_rows(point_of(model, first(text, 150))), 0);
  EXPECT_LT(new_rows(point_of(model, edited)), whole / 6);
  EXPECT_EQ(new_rows(point_of(model, unrelated)), whole) << "five tokens must not keep a long segment alive";
}

TEST_F(SessionFolder, AConversationKeepsItsFirstPointAndItsLastThree) {
  const auto turns = points_of(model, random_tokens(70, kVocabulary, 3), {10, 20, 30, 40, 50, 60, 70});
  Sessions sessions(model, path);
  for (const Point& turn : turns) sessions.save(turn);
  for (size_t i = 0; i < turns.size(); ++i) EXPECT_EQ(sessions.has(turns[i]), i == 0 || i >= 4) << i;
  EXPECT_EQ(files_in(path, ".point").size(), 4);
}

TEST_F(SessionFolder, ALongSystemPromptStaysAfterAShorterPoint) {
  const auto turns = points_of(model, random_tokens(70, kVocabulary, 3), {3, 30, 40, 50, 60, 70});
  Sessions sessions(model, path);
  for (const Point& turn : turns) sessions.save(turn);
  for (size_t i = 0; i < turns.size(); ++i) EXPECT_EQ(sessions.has(turns[i]), i != 2) << i;
}

TEST_F(SessionFolder, AWriterThatIsBehindStartsWithTheNewestAndIsDrained) {
  const auto turns = points_of(model, random_tokens(70, kVocabulary, 4), {10, 20, 30, 40, 50, 60, 70});
  {
    Sessions sessions(model, path);
    for (const Point& turn : turns) sessions.keep(turn);
    EXPECT_EQ(turns[2].use_count(), 1) << "a needless point is let go at once";
    while (sessions.archive.longest_prefix(turns.back()->tokens()) == 0) sessions.archive.advance();
    EXPECT_TRUE(sessions.has(turns.back()));
  }
  const Sessions sessions(model, path);
  for (size_t i = 0; i < turns.size(); ++i) EXPECT_EQ(sessions.has(turns[i]), i == 0 || i >= 4) << i;
}

TEST_F(SessionFolder, TheLeastRecentlyUsedGoesAtTheLimit) {
  const std::vector<Point> points{conversation(1), conversation(2), conversation(3), conversation(4)};
  const size_t each = bytes_of(points[0]);
  {
    Sessions sessions(model, path, 3 * each);
    for (int i = 0; i < 3; ++i) sessions.save(points[i]);
    ASSERT_NE(sessions.load(points[0]->tokens()), nullptr);
  }
  {
    Sessions sessions(model, path, 3 * each);
    sessions.save(points[3]);
    for (int i = 0; i < 4; ++i) EXPECT_EQ(sessions.has(points[i]), i != 1) << i;
    EXPECT_EQ(bytes_in(path), 3 * each);
  }

  Sessions smaller(model, path, each);
  EXPECT_EQ(bytes_in(path), each);
  const Point too_large = point_of(model, random_tokens(100, kVocabulary, 5));
  const auto warnings = warnings_of([&] { smaller.save(too_large); });
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_TRUE(warnings[0].ends_with("raise --session-dir-gib")) << warnings[0];
  EXPECT_TRUE(smaller.has(points[3]));
}

TEST_F(SessionFolder, AReplyThatWasNotSentBackGoesBeforeOlderConversations) {
  const Tokens text = random_tokens(60, kVocabulary, 6);
  Tokens with_reasoning = first(text, 30);
  ++with_reasoning[20];
  const auto turns = points_of(model, text, {10, 20, 40, 50, 60});
  const Point older = conversation(7);
  const Point reply = point_of(model, with_reasoning);
  {
    Sessions sessions(model, path);
    for (const Point& point : {older, turns[0], turns[1], reply, turns[2], turns[3], turns[4]})
      sessions.save(point);
    EXPECT_TRUE(sessions.has(reply));
  }
  const Sessions sessions(model, path, bytes_in(path) - 1);
  EXPECT_FALSE(sessions.has(reply));
  EXPECT_TRUE(sessions.has(older));
}

TEST_F(SessionFolder, SweepsWhatACrashLeftAndNothingElse) {
  const fs::path own = Sessions(model, path).folder.path();
  Sessions(model, path).save(conversation(1));
  fs::remove(files_in(path, ".point").begin()->first);

  const std::string name(32, 'a');
  const fs::path outside = temporary.write("outside", "precious");
  for (const fs::path& file :
       {path / "notes.txt", own / "notes.point", own / (name + ".point"), own / (name + ".rows")}) {
    std::ofstream(file) << "somebody else's";
  }
  fs::create_symlink(outside, own / (std::string(32, 'b') + ".rows"));
  std::ofstream(own / disk::kTemporaryName) << "half";

  EXPECT_EQ(warnings_of([&] { Sessions(model, path).finish(); }).size(), 1);
  EXPECT_EQ(files_in(path).size(), 4);
  for (const auto& [file, bytes] : files_in(path)) EXPECT_EQ(bytes, 15) << file;
  EXPECT_TRUE(fs::is_symlink(own / (std::string(32, 'b') + ".rows")));
}

TEST_F(SessionFolder, FollowsNoLink) {
  const Point point = conversation(1);
  const fs::path outside = temporary.write("outside", "precious");
  fs::path own;
  {
    Sessions sessions(model, path);
    own = sessions.folder.path();
    fs::create_symlink(outside, own / disk::kTemporaryName);
    sessions.save(point);
    EXPECT_EQ(fs::file_size(outside), 8);

    sessions.save(point);
    const fs::path segment = files_in(path, ".rows").begin()->first;
    fs::rename(segment, temporary.path() / "moved");
    fs::create_symlink(temporary.path() / "moved", segment);
    EXPECT_EQ(sessions.load(point->tokens()), nullptr);
  }
  fs::rename(own, temporary.path() / "elsewhere");
  fs::create_directory_symlink(temporary.path() / "elsewhere", own);
  EXPECT_THROW(Sessions(model, path), Error);
  EXPECT_THROW(Sessions(model, outside), Error);
}

TEST_F(SessionFolder, OnlyItsOwnerCanReadIt) {
  const mode_t mask = ::umask(0);
  Sessions(model, path).save(conversation(1));
  ::umask(mask);
  const fs::path own = files_in(path).begin()->first.parent_path();
  for (const auto& entry : fs::recursive_directory_iterator(temporary.path())) {
    EXPECT_EQ(entry.status().permissions(), static_cast<fs::perms>(entry.is_directory() ? 0700 : 0600))
        << entry;
  }
  fs::permissions(own, fs::perms::all);
  Sessions(model, path).finish();
  EXPECT_EQ(fs::status(own).permissions(), fs::perms::owner_all);
}

TEST_F(SessionFolder, ASecondProcessOnlyReadsUntilTheFirstHasGone) {
  const std::vector<Point> points{conversation(1), conversation(2), conversation(3)};
  std::optional<Sessions> owner(std::in_place, model, path);
  owner->save(points[0]);
  std::ofstream(owner->folder.path() / disk::kTemporaryName) << "being written";
  const auto before = files_in(path);

  Sessions guest(model, path);
  guest.save(points[1]);
  EXPECT_NE(guest.load(points[0]->tokens()), nullptr);
  EXPECT_EQ(files_in(path), before);

  fs::remove(owner->folder.path() / disk::kTemporaryName);
  owner->save(points[2]);
  owner.reset();
  guest.save(points[1]);
  for (const Point& point : points) EXPECT_NE(guest.load(point->tokens()), nullptr);
}

TEST_F(SessionFolder, AFullDiskCostsOnlyTheSaving) {
  const std::vector<Point> points{conversation(1), conversation(2)};
  Sessions sessions(model, path);
  sessions.save(points[0]);
  const auto before = files_in(path);

  rlimit usual{};
  ASSERT_EQ(::getrlimit(RLIMIT_FSIZE, &usual), 0);
  // The first limit stops the segment, and the second the point's own file.
  for (const size_t room : {size_t{4096}, bytes_in(path, ".rows")}) {
    const auto warnings = warnings_of([&] {
      const rlimit full{room, usual.rlim_max};
      ::setrlimit(RLIMIT_FSIZE, &full);
      sessions.save(points[1]);
      ::setrlimit(RLIMIT_FSIZE, &usual);
    });
    EXPECT_EQ(warnings.size(), 1);
    EXPECT_FALSE(sessions.has(points[1]));
    EXPECT_EQ(files_in(path), before);
  }
  sessions.save(points[1]);
  for (const Point& point : points) EXPECT_NE(sessions.load(point->tokens()), nullptr);
}

TEST_F(SessionFolder, RunningOutOfDescriptorsDeletesNothing) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "UBSan opens a pipe to check an object's type, and without one calls every object invalid";
#endif
  const Point point = conversation(1);
  Sessions sessions(model, path);
  sessions.save(point);
  const auto before = files_in(path);

  rlimit usual{};
  ASSERT_EQ(::getrlimit(RLIMIT_NOFILE, &usual), 0);
  const rlimit none{0, usual.rlim_max};
  ::setrlimit(RLIMIT_NOFILE, &none);
  const bool loaded = sessions.load(point->tokens()) != nullptr;
  ::setrlimit(RLIMIT_NOFILE, &usual);

  EXPECT_FALSE(loaded);
  EXPECT_EQ(files_in(path), before);
}

TEST_F(SessionFolder, GivesMemoryBackInTheMiddleOfAWrite) {
  Sessions sessions(model, path);
  for (int trial = 0; trial < 10; ++trial) {
    Point point = conversation(trial);
    const Tokens key(point->tokens().begin(), point->tokens().end());
    const std::string rows = rows_of(point);
    sessions.keep(point);
    sessions.archive.advance();
    std::this_thread::sleep_for(std::chrono::microseconds(20 << trial));
    sessions.archive.abandon(*point);
    point.reset();
    ASSERT_EQ(model->pool().host().in_use(), 0);

    const Point in_the_same_frames = conversation(100);
    sessions.finish();
    EXPECT_TRUE(sessions.archive.longest_prefix(key) == 0 || rows_of(sessions.load(key)) == rows);
    EXPECT_EQ(files_in(path).size(), 2 * files_in(path, ".point").size());
  }
}

TEST_F(SessionFolder, ALoadThatIsGivenUpLosesNothing) {
  const Tokens key = random_tokens(60, kVocabulary, 8);
  Sessions sessions(model, path);
  sessions.save(point_of(model, key));
  for (int trial = 0; trial < 10; ++trial) {
    auto load = sessions.archive.load(key);
    sessions.archive.advance();
    std::this_thread::sleep_for(std::chrono::microseconds(10 << trial));
    load.reset();
    ASSERT_EQ(model->pool().host().in_use(), 0);
  }
  EXPECT_TRUE(rows_of(sessions.load(key)) == rows_of(point_of(model, key)));
}

TEST_F(SessionFolder, AFullHostDropsOtherPointsToLoad) {
  const Tokens key = random_tokens(60, kVocabulary, 9);
  Sessions(model, path).save(point_of(model, key));
  const int frames = PointRows::blank_frames(model->pool().layout(), 60);
  LoadedModel small("cpu", data_path("golden/tiny-mixed"), {.plan = {.context = 512}, .host_frames = frames});
  Sessions sessions(small, path);
  Point other = PointRows::blank(small->pool(), key)->point();

  EXPECT_EQ(sessions.load(key), nullptr);
  small->pool().on_shortage([&] { return std::exchange(other, nullptr) != nullptr; });
  EXPECT_NE(sessions.load(key), nullptr);
}

}  // namespace
}  // namespace bellows::test
