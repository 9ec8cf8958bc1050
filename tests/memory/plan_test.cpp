#include "memory/plan.h"

#include <gtest/gtest.h>

#include <random>
#include <string>

#include "arch/read_companions.h"
#include "arch/read_model.h"
#include "arch/synthetic/companions.h"
#include "arch/synthetic/synthetic.h"
#include "backend/cuda/cuda_backend.h"
#include "forward/loaded_model.h"
#include "memory/traffic.h"

namespace bellows {
namespace {

constexpr size_t kPlenty = 1024 * kGiB;
constexpr PlanOptions kServing{.sequences = 4, .prompt_rows = 2048};
/// With every way to save memory.
constexpr PlanOptions kThrifty{.sequences = 4,
                               .prompt_rows = 2048,
                               .least_prompt_rows = 512,
                               .stream_weights = true,
                               .saved_points = 2,
                               .host_limit = 7 * kGiB,
                               .process_bytes = kGiB,
                               .driver_bytes = 700 * kMiB};

/// Plans for the full-size mixed model, of which no matrix is ever read.
class Plan : public testing::TestWithParam<std::string> {
 protected:
  static const Model& model() {
    static const Model kModel = read_model(synthetic::make_checkpoint("volundr-32b-mixed"));
    return kModel;
  }

  MemoryPlan plan(int context, size_t available, PlanOptions options = kServing) {
    options.context = context;
    return plan_memory(model(), options, *footprint_, available);
  }

  std::string refusal(int context, size_t available, const PlanOptions& options = kServing) {
    try {
      plan(context, available, options);
      return "accepted";
    } catch (const Error& error) {
      return error.what();
    }
  }

  /// 0 if it is refused.
  int default_context(size_t budget, const PlanOptions& options) {
    try {
      return plan(0, budget, options).limits().context;
    } catch (const Error&) {
      return 0;
    }
  }

  WorkerPool workers_{1};
  std::unique_ptr<Footprint> footprint_ =
      GetParam() == "cuda" ? make_cuda_footprint() : test::make_backend(GetParam(), workers_);
};

INSTANTIATE_TEST_SUITE_P(, Plan, testing::Values("cpu", "cuda"), test::name_of_backend);

TEST_P(Plan, KeepsOnlyWhatTheModelCanRead) {
  const CacheLayout caches = plan(0, kPlenty).caches;
  EXPECT_EQ(caches.limits.context, 262144);
  EXPECT_EQ(caches.frame_bytes, 256 * 1024);
  // For each token: the dense layer's key and value, and a quarter of a block's two means in 17 layers.
  const size_t growth = caches.peak_frames(262144) - caches.peak_frames(131072);
  EXPECT_EQ(growth * caches.frame_bytes, size_t{131072} * (4096 + 17 * (4096 + 256) / 4));
}

TEST_P(Plan, TheMixedBuildFitsSixteenGibibytesAt32K) {
  constexpr size_t kDriverBytes = 600 * kMiB;
  const MemoryPlan served = plan(32768, kPlenty);
  EXPECT_LT(served.device_bytes() + kDriverBytes, 15 * kGiB);
}

TEST_P(Plan, AGivenContextTakesOnlyWhatItNeeds) {
  const MemoryPlan roomy = plan(32768, kPlenty);
  const int one_sequence = roomy.caches.peak_frames(32768);
  EXPECT_EQ(roomy.frames, one_sequence + 3 * roomy.caches.peak_frames(kServing.side_context));

  const size_t least = roomy.device_bytes() - (roomy.frames - one_sequence) * roomy.caches.frame_bytes;
  EXPECT_EQ(plan(32768, least).frames, one_sequence);
  EXPECT_THROW(plan(32768, least - 1), Error);
}

TEST_P(Plan, ChoosesTheLongestContextThatFitsAndNamesItInARefusal) {
  for (const size_t available : {14 * kGiB, 15 * kGiB + 12345}) {
    const MemoryPlan chosen = plan(0, available);
    const int context = chosen.limits().context;
    EXPECT_LE(chosen.device_bytes(), available);
    EXPECT_GE(chosen.frames, chosen.caches.peak_frames(context));
    for (const int too_long : {context + 1, 262144}) {
      const std::string message = refusal(too_long, available);
      EXPECT_TRUE(message.ends_with("the longest context that fits is --ctx " + std::to_string(context)))
          << message;
    }
  }
}

TEST_P(Plan, RefusesWhatNoContextCanMend) {
  EXPECT_NE(refusal(0, 8 * kGiB).find("no context fits"), std::string::npos) << refusal(0, 8 * kGiB);
  EXPECT_NE(refusal(262145, kPlenty).find("pass --ctx 262144 or less"), std::string::npos);
}

TEST_P(Plan, StaysWithinBothLimitsAndHoldsItsContext) {
  std::mt19937_64 random(1);
  int tiered = 0;
  int streamed = 0;
  int refused = 0;
  for (int trial = 0; trial < 60; ++trial) {
    PlanOptions options = kThrifty;
    options.sequences = 1 + static_cast<int>(random() % 16);
    options.cache = random() % 4 == 0 ? CacheFormat::Int8 : CacheFormat::Native;
    options.host_limit = 2 * kGiB + random() % (8 * kGiB);
    const size_t budget = 9 * kGiB + random() % (11 * kGiB);
    int context = 1 + static_cast<int>(random() % 262144);
    SCOPED_TRACE(testing::Message() << "trial " << trial);

    const std::string message = refusal(context, budget, options);
    if (message != "accepted") {
      ++refused;
      if (message.find("no context fits") != std::string::npos) {
        EXPECT_THROW(plan(2, budget, options), Error);
        continue;
      }
      context = std::stoi(message.substr(message.rfind(' ')));
      EXPECT_THROW(plan(context + 1, budget, options), Error) << message;
    }
    const MemoryPlan made = plan(context, budget, options);
    const CacheLayout& caches = made.caches;
    EXPECT_EQ(caches.limits.context, context);
    EXPECT_LE(made.budgeted_bytes(), budget);
    EXPECT_LE(made.host_bytes(), options.host_limit);
    if (made.tiered) {
      EXPECT_GE(made.frames, caches.least_frames(context) + caches.staging_frames(context));
      EXPECT_GE(made.host_frames,
                caches.spilled_frames(context, made.frames) + 2 * caches.point_frames(context));
    } else {
      EXPECT_GE(made.frames, caches.peak_frames(context));
    }
    tiered += made.tiered ? 1 : 0;
    streamed += made.streaming.layers.empty() ? 0 : 1;
  }
  EXPECT_GT(std::min({tiered, streamed, refused}), 3);
}

TEST_P(Plan, TheContextGrowsWithTheBudget) {
  std::vector<int> contexts;
  for (size_t budget = 4 * kGiB; budget < 16 * kGiB; budget += 333 * kMiB) {
    contexts.push_back(default_context(budget, kThrifty));
  }
  EXPECT_TRUE(std::ranges::is_sorted(contexts)) << testing::PrintToString(contexts);
  EXPECT_EQ(contexts.front(), 0);
  EXPECT_EQ(contexts.back(), 262144);
}

TEST_P(Plan, GivesUpTheCheapestThingFirst) {
  // Each stage begins one byte below the least that the one before needs.
  const auto least_bytes = [&](const MemoryPlan& made) {
    const CacheLayout& caches = made.caches;
    const int context = caches.limits.context;
    const int frames = made.tiered ? caches.least_frames(context) + caches.staging_frames(context)
                                   : caches.peak_frames(context);
    return made.budgeted_bytes() - (made.frames - frames) * caches.frame_bytes;
  };
  PlanOptions options = kThrifty;
  options.far_cache_slots = 0;
  const MemoryPlan resident = plan(0, kPlenty, options);
  EXPECT_FALSE(resident.tiered);

  MemoryPlan made = plan(0, least_bytes(resident) - 1, options);
  EXPECT_TRUE(made.tiered);
  for (const int rows : {2048, 1024, 512}) {
    EXPECT_EQ(made.limits().prompt_rows, rows);
    EXPECT_EQ(made.limits().context, 262144);
    made = plan(0, least_bytes(made) - 1, options);
  }
  EXPECT_LT(made.limits().context, 262144);
  EXPECT_EQ(made.weight_bytes, resident.weight_bytes);

  made = plan(0, resident.weight_bytes + resident.driver_bytes, options);
  EXPECT_EQ(made.limits().context, kStreamedContext);
  EXPECT_FALSE(made.streaming.layers.empty());
}

TEST_P(Plan, TheFarCacheTakesWhatIsLeftOrWhatIsAskedFor) {
  EXPECT_EQ(plan(0, 16 * kGiB, kThrifty).far_cache_slots, 8192);
  EXPECT_EQ(plan(0, kPlenty, kThrifty).far_cache_bytes, 0);
  PlanOptions options = kThrifty;
  options.far_cache_slots = 100;
  EXPECT_EQ(plan(0, 16 * kGiB, options).far_cache_slots, 104);
}

TEST_P(Plan, TheFarCacheBorrowsFromPromptStepsOnlyWhenLittleIsLeft) {
  EXPECT_FALSE(plan(0, 16 * kGiB, kThrifty).far_cache_borrows);
  int borrowing = 0;
  for (size_t budget = 14 * kGiB; budget <= 16 * kGiB; budget += kGiB / 8) {
    const MemoryPlan made = plan(0, budget, kThrifty);
    EXPECT_LE(made.budgeted_bytes(), budget);
    if (!made.far_cache_borrows) continue;
    ++borrowing;
    MemoryPlan own = made;
    set_far_cache(own, made.far_cache_slots);
    EXPECT_GT(own.budgeted_bytes(), budget);
  }
  EXPECT_GT(borrowing, 0);
}

TEST_P(Plan, SaysWhenTheHostIsWhatIsShort) {
  PlanOptions options = kThrifty;
  options.host_limit = 3 * kGiB;
  const std::string message = refusal(262144, 15 * kGiB, options);
  EXPECT_NE(message.find("raise --host-gib"), std::string::npos) << message;
  EXPECT_EQ(refusal(262144, 12 * kGiB, options).find("--host-gib"), std::string::npos);
}

TEST(Streaming, SpreadsItsLayersEvenly) {
  const std::vector<size_t> layer_bytes{1, 2, 3, 4, 5, 60, 7, 8, 9};
  const Streaming streaming = spread_streaming(layer_bytes, 3);
  EXPECT_EQ(streaming.layers, (std::vector{2, 5, 8}));
  EXPECT_EQ(streaming.host_bytes, 72);
  EXPECT_EQ(streaming.place_bytes, 60);
}

TEST_P(Plan, RoundsItsLimitsToWholeSteps) {
  const StepLimits limits =
      plan(100, kPlenty, {.sequences = 5, .prompt_rows = 2048, .reply_rows_per_sequence = 7}).limits();
  EXPECT_EQ(limits.prompt_rows, 128);
  EXPECT_EQ(limits.reply_rows, 48);
  EXPECT_EQ(plan(100, kPlenty, {.sequences = 64, .reply_rows_per_sequence = 8}).limits().reply_rows,
            kMaxReplyRows);
}

TEST_P(Plan, HoldsMatricesAtTheirTrueWidths) {
  const size_t planned = plan(0, kPlenty).weight_bytes;
  double true_widths = 0;
  for (const LinearSpec& spec : all_specs(model(), HeadFormat::Int8)) {
    for (const StoredMatrix& matrix : spec.matrices) {
      true_widths += static_cast<double>(matrix.format().bytes(matrix.rows(), matrix.cols()));
    }
  }
  EXPECT_NEAR(true_widths, 11.1e9, 0.1e9);
  // What lies beyond them is padding, and 54 million small parameters in up to four bytes each.
  EXPECT_GT(planned, true_widths);
  EXPECT_LT(planned, 1.01 * true_widths + 4 * 54e6);
}

TEST_P(Plan, CountsTheTrafficOfADecodeStep) {
  const MemoryPlan full = plan(0, kPlenty);
  const auto cache_megabytes = [&](int position, int sequences) {
    return static_cast<double>(decode_traffic(model(), full, position, sequences) - full.weight_bytes) / 1e6;
  };
  constexpr double kState = 2 * 169.9;
  EXPECT_NEAR(cache_megabytes(4095, 1), kState + 302, 1);
  EXPECT_NEAR(cache_megabytes(262143, 2), 2 * (kState + 1675), 2);
}

/// The same model with both draft models, as a server plans it.
class DraftPlan : public Plan {
 protected:
  static constexpr PlanOptions kDrafting = [] {
    PlanOptions options = kThrifty;
    options.reply_rows_per_sequence = kMaxReplyRowsPerSequence;
    options.draft_bits = {4, 4};
    options.host_limit = 10 * kGiB;
    return options;
  }();

  static const Model& drafting() {
    static const Model kModel = [] {
      Model both = model();
      both.drafter = std::make_shared<Drafter>(read_drafter(synthetic::make_drafter(both), both));
      both.mtp = std::make_shared<MtpHead>(read_mtp_head(synthetic::make_mtp_head(both), both));
      return both;
    }();
    return kModel;
  }

  MemoryPlan draft_plan(size_t budget, const PlanOptions& options = kDrafting) {
    return plan_memory(drafting(), options, *footprint_, budget);
  }
};

INSTANTIATE_TEST_SUITE_P(, DraftPlan, testing::Values("cuda"), test::name_of_backend);

TEST_P(DraftPlan, HasThePublishedSizes) {
  const MemoryPlan made = draft_plan(kPlenty);
  EXPECT_NEAR(made.drafter_weight_bytes, 0.93e9, 0.04e9);
  EXPECT_NEAR(made.mtp_weight_bytes, 0.22e9, 0.02e9);
  EXPECT_EQ(made.draft_table_bytes, size_t{248320} * (5120 + 2 * 256) * 2);
  EXPECT_EQ(plan(0, kPlenty).draft_table_bytes, 0);

  const auto traffic = [&](int position, bool drafter, int mtp_steps) {
    return draft_traffic(drafting(), made, position, 1, drafter, mtp_steps);
  };
  constexpr size_t kShortlist = size_t{32768} * (5120 + 4);
  EXPECT_EQ(traffic(9999, true, 0), made.drafter_weight_bytes + kShortlist + size_t{2048} * 20480);
  EXPECT_EQ(traffic(99, false, 4), 4 * (made.mtp_weight_bytes + kShortlist + size_t{100} * 4096));
}

TEST_P(DraftPlan, RoundsTheDrafterFurtherBeforeItShortensStepsOrTheContext) {
  std::vector<std::pair<int, int>> stages;
  MemoryPlan made = draft_plan(17 * kGiB);
  for (size_t budget = 17 * kGiB; made.limits().context == 262144; made = draft_plan(budget -= 64 * kMiB)) {
    EXPECT_LE(made.budgeted_bytes(), budget);
    EXPECT_EQ(made.context_without_drafts, 0);
    const std::pair stage{made.limits().prompt_rows, made.draft_bits.drafter};
    if (stages.empty() || stages.back() != stage) stages.push_back(stage);
  }
  ASSERT_GE(stages.size(), 3);
  EXPECT_EQ(stages[0], std::pair(2048, 4));
  EXPECT_EQ(stages[1], std::pair(2048, 3));
  EXPECT_EQ(stages.back(), std::pair(512, 3));
  EXPECT_EQ(made.context_without_drafts, 262144);
}

TEST_P(DraftPlan, KeepsRoomForAShortRequestBesideTheLongestOne) {
  PlanOptions options = kDrafting;
  options.second_context = 2048;
  const size_t budget = 15 * kGiB + 512 * kMiB;
  const MemoryPlan made = draft_plan(budget, options);
  const CacheLayout& caches = made.caches;
  EXPECT_EQ(caches.limits.context, 262144);
  EXPECT_LE(made.budgeted_bytes(), budget);
  EXPECT_GE(made.frames,
            caches.least_frames(262144) + caches.staging_frames(262144) + caches.peak_frames(2048));
}

}  // namespace
}  // namespace bellows
