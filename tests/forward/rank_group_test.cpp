// Ranks sum in one order, and none of them ever waits for good.

#include <chrono>
#include <thread>

#include "backend/cuda/cuda_backend.h"
#include "backend/ranks/rendezvous.h"
#include "backend/ranks/self_test.h"
#include "backend/ranks/turns.h"
#include "forward/loaded_model.h"
#include "support/test_data.h"

namespace bellows::test {
namespace {

using namespace std::chrono_literals;

/// Stands in for NCCL between CPU backends: its ranks run at once, and an abort is final.
class Wires : public Transport {
 public:
  explicit Wires(int ranks, double seconds = 60) : parts_(ranks), seconds_(seconds), rendezvous_(ranks) {}

  void gather(int rank, std::span<const std::byte> part, std::byte* parts) override {
    parts_[rank] = part;
    meet();
    for (size_t index = 0; index < parts_.size(); ++index) {
      std::ranges::copy(parts_[reversed ? parts_.size() - 1 - index : index], parts + index * part.size());
    }
    meet();
  }

  void abort() override { rendezvous_.call_off(); }
  bool recover() override { return false; }
  [[nodiscard]] std::optional<double> patience_seconds() const override { return seconds_; }

  bool reversed = false;

 private:
  void meet() { require(rendezvous_.meet(), "aborted"); }

  std::vector<std::span<const std::byte>> parts_;
  double seconds_;
  Rendezvous rendezvous_;
};

class SeparateDevices : public testing::Test {
 protected:
  RankGroup connect(int ranks, std::unique_ptr<Transport> transport) {
    std::vector<Backend*> backends;
    backends.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank)
      backends.push_back(owners_.emplace_back(make_backend("cpu", workers)).get());
    return {backends, std::move(transport)};
  }

  WorkerPool workers{2};

 private:
  std::vector<std::unique_ptr<Backend>> owners_;
};

void reduce_a_row(RankGroup& group, int rank) {
  std::array<float, 8> row{};
  std::array<float, 32> parts{};
  group.reduce(rank, {.rows = 1}, {row.data(), 8}, std::as_writable_bytes(std::span(parts)));
}

std::string failure_of(RankGroup& group, const RankGroup::Work& work) {
  try {
    group.run(work);
    return "none";
  } catch (const DeviceLost& error) {
    return std::string("lost: ") + error.what();
  } catch (const Error& error) {
    return error.what();
  }
}

/// Prompt rows and recorded reply rows, of a sequence that was saved, evicted and restored on the way.
std::vector<float> converse(RankGroup& group, WorkerPool& workers) {
  const LoadedModel source("exact", data_path("golden/real-heads-mixed"), {.plan = {.context = 64}});
  const Model& model = source.description();
  MemoryPlan plan =
      plan_memory(model, {.context = 700, .prompt_rows = 640, .ranks = group.size(), .host_limit = kGiB},
                  group.backend(0), kGiB);
  plan.parts_bytes = parts_bytes(model, plan.caches);  // even for a rank alone
  DeviceModel device(model, plan, group.backend(0), workers, {.record_replies = true, .ranks = &group});

  auto sequence = std::make_unique<Sequence>(device.pool());
  std::vector<float> logits;
  for (const int rows : {576, 1, 64, 1, 1}) {
    Batch batch{.row_class = rows == 1 ? RowClass::Reply : RowClass::Prompt, .wants_logits = true};
    batch.add(*sequence, random_tokens(rows, model.vocabulary, rows));
    device.run(batch);
    logits.resize(logits.size() + model.vocabulary);
    device.read_logits(rows - 1, std::span(logits).last(model.vocabulary));
    sequence->commit(rows);
    const auto point = device.save(*sequence);
    sequence.reset();
    device.pool().make_room(plan.frames + 1);
    sequence = device.restore(point);
    device.pool().make_room(plan.frames + 1);
  }
  return logits;
}

using SharedDevice = OnEachBackend;
INSTANTIATE_TEST_SUITE_P(, SharedDevice, model_backends(), name_of_backend);

TEST_P(SharedDevice, SumsInRankOrder) {
  WorkerPool workers(2);
  const std::unique_ptr<Backend> backend = make_backend(GetParam(), workers);
  for (const int ranks : {2, 4}) {
    RankGroup group(*backend, ranks);
    EXPECT_TRUE(reduces_rightly(group)) << ranks;
  }
}

TEST(Turns, AnyRankMayFailOrStopEarlyAndTheNextRoundIsSound) {
  WorkerPool workers(1);
  const std::unique_ptr<Backend> backend = make_backend("cpu", workers);
  RankGroup group(*backend, 4);
  for (int faulty = 0; faulty < 4; ++faulty) {
    for (int reduces = 0; reduces < 3; ++reduces) {
      const auto stopping = [&](bool throws) {
        return failure_of(group, [&](int rank) {
          for (int done = 0; done < (rank == faulty ? reduces : 3); ++done) reduce_a_row(group, rank);
          require(rank != faulty || !throws, "planted");
        });
      };
      EXPECT_EQ(stopping(true), "planted");
      EXPECT_TRUE(stopping(false).starts_with("internal error: rank"));
      EXPECT_EQ(failure_of(group, [&](int rank) { reduce_a_row(group, rank); }), "none");
    }
  }
  EXPECT_TRUE(reduces_rightly(group));
}

TEST_F(SeparateDevices, TheSelfTestSeesAnotherOrderOfAdding) {
  for (const bool reversed : {false, true}) {
    auto wires = std::make_unique<Wires>(4);
    wires->reversed = reversed;
    RankGroup group = connect(4, std::move(wires));
    EXPECT_EQ(reduces_rightly(group), !reversed);
  }
}

TEST_F(SeparateDevices, ARankThatFailsReleasesTheOthers) {
  RankGroup group = connect(4, std::make_unique<Wires>(4));
  const auto work = [&](int rank) {
    reduce_a_row(group, rank);
    require(rank != 2, "planted");
    reduce_a_row(group, rank);
  };
  EXPECT_EQ(failure_of(group, work), "lost: rank 2 failed: planted");
}

TEST_F(SeparateDevices, ARankThatNeverComesIsNotAwaitedForGood) {
  RankGroup group = connect(2, std::make_unique<Wires>(2, 0.02));
  const std::string failure = failure_of(group, [&](int rank) {
    if (rank == 0) reduce_a_row(group, rank);
  });
  EXPECT_TRUE(failure.starts_with("lost: the GPUs waited 0.02 s")) << failure;
}

TEST_F(SeparateDevices, ARankThatCannotBeStoppedEndsTheProcess) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  RankGroup group = connect(2, std::make_unique<Wires>(2, 0.02));
  const auto stuck = [](int rank) {
    if (rank == 1) std::this_thread::sleep_for(1h);
  };
  EXPECT_EXIT(group.run(stuck), testing::ExitedWithCode(1), "A rank cannot be stopped");
}

TEST_F(SeparateDevices, GiveTheBitsOfRanksThatTakeTurns) {
  RankGroup separate = connect(2, std::make_unique<Wires>(2));
  RankGroup shared(separate.backend(0), 2);
  EXPECT_TRUE(same_bits(converse(separate, workers), converse(shared, workers)));
}

/// Any other failure is left for the test to meet.
bool has_nccl(std::span<Backend* const> gpus) {
  try {
    make_nccl_transport(gpus);
    return true;
  } catch (const Error& error) {
    return std::string_view(error.what()).find("libnccl.so.2 did not load") == std::string_view::npos;
  }
}

TEST(NcclOnGpu, ARankAloneKeepsItsBitsInsideRecordedSteps) {
  if (!cuda_device_present()) GTEST_SKIP() << "needs a GPU, NCCL and a build with CUDA";
  WorkerPool workers(2);
  const std::unique_ptr<Backend> gpu = make_cuda_backend();
  const std::vector gpus{gpu.get()};
  if (!has_nccl(gpus)) GTEST_SKIP() << "needs NCCL";
  RankGroup joined(gpus, make_nccl_transport(gpus));
  RankGroup alone(gpus, std::make_unique<Turns>(*gpu, 1));
  EXPECT_TRUE(reduces_rightly(joined));
  EXPECT_TRUE(same_bits(converse(joined, workers), converse(alone, workers)));
}

TEST(NcclOnGpu, TwoGpusGiveTheBitsOfRanksThatTakeTurns) {
  if (cuda_device_count() < 2) GTEST_SKIP() << "needs two GPUs of one kind, and NCCL";
  WorkerPool workers(2);
  const std::array owners{make_cuda_backend(0), make_cuda_backend(1)};
  const std::vector gpus{owners[0].get(), owners[1].get()};
  if (gpus[0]->name() != gpus[1]->name() || !has_nccl(gpus))
    GTEST_SKIP() << "needs GPUs of one kind, and NCCL";
  RankGroup separate(gpus, make_nccl_transport(gpus));
  RankGroup shared(*gpus[0], 2);
  EXPECT_TRUE(same_bits(converse(separate, workers), converse(shared, workers)));
}

}  // namespace
}  // namespace bellows::test
