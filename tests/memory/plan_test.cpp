#include "memory/plan.h"

#include <gtest/gtest.h>

#include <string>

#include "arch/read_model.h"
#include "arch/synthetic/synthetic.h"
#include "forward/loaded_model.h"
#include "memory/traffic.h"

namespace bellows {
namespace {

constexpr size_t kPlenty = 1024 * kGiB;
constexpr PlanOptions kServing{.sequences = 4, .prompt_rows = 2048};

/// Plans for the full-size mixed model, of which no matrix is ever read.
class Plan : public test::OnEachBackend {
 protected:
  static const Model& model() {
    static const Model kModel = read_model(synthetic::make_checkpoint("volundr-32b-mixed"));
    return kModel;
  }

  MemoryPlan plan(int context, size_t available, PlanOptions options = kServing) {
    if (!backend_) backend_ = test::make_backend(GetParam(), workers_);
    options.context = context;
    return plan_memory(model(), options, *backend_, available);
  }

  std::string refusal(int context, size_t available) {
    try {
      return "accepted: " + plan(context, available).summary();
    } catch (const Error& error) {
      return error.what();
    }
  }

  WorkerPool workers_{1};
  std::unique_ptr<Backend> backend_;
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
  EXPECT_LT(served.device_bytes() + kDriverBytes, 15 * kGiB) << served.summary();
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
  EXPECT_NE(refusal(0, 8 * kGiB).find("no context fits beside 10."), std::string::npos)
      << refusal(0, 8 * kGiB);
  EXPECT_NE(refusal(262145, kPlenty).find("pass --ctx 262144 or less"), std::string::npos);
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

}  // namespace
}  // namespace bellows
