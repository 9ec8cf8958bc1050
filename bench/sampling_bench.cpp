// Sampling from Volundr 32B's vocabulary on the GPU, beside the time that reading the logits takes.

#include <fmt/base.h>

#include <cmath>
#include <vector>

#include "backend/harness/real_shapes.h"
#include "backend/harness/rig.h"
#include "timing.h"

namespace bellows::bench {
namespace {

using test::kRealVocabulary;

constexpr int kRowCounts[] = {1, 8, kMaxReplyRows};
constexpr int kChain = 32;

struct Filter {
  const char* name;
  RowSampling settings;
};

constexpr Filter kFilters[] = {{"greedy", {}},
                               {"top_k 20, top_p 0.95", {.temperature = 0.6F, .top_k = 20, .top_p = 0.95F}},
                               {"top_k 64", {.temperature = 1, .top_k = 64}},
                               {"top_p 0.9", {.temperature = 1, .top_p = 0.9F}},
                               {"min_p 0.05", {.temperature = 1, .min_p = 0.05F}},
                               {"no filter", {.temperature = 1}}};

/// Flat logits, as from random weights, are the worst case. A trained model has a few far above the rest.
test::Values make_logits(bool peaked) {
  test::Values logits = test::random_values(kMaxReplyRows, kRealVocabulary, 1, 2);
  for (int row = 0; peaked && row < logits.rows; ++row) {
    for (int i = 0; i < 1000; ++i)
      logits.at(row, i * 37 % 20011) += 20 - 2 * std::log(static_cast<float>(i + 1));
  }
  return logits;
}

void measure(test::Rig& rig, bool peaked) {
  Backend& backend = rig.backend();
  const FloatRows logits = rig.float_rows(make_logits(peaked));
  for (const Filter& filter : kFilters) {
    std::vector<RowSampling> settings(kMaxReplyRows + kChain, filter.settings);
    for (size_t i = 0; i < settings.size(); ++i) settings[i].seed = i;
    const RowSampling* rows = rig.upload(settings);
    auto* tokens = rig.array<Token>(kMaxReplyRows);
    fmt::print("{:8}{:22}", peaked ? "peaked" : "flat", filter.name);
    for (const int count : kRowCounts) {
      const StepView step = rig.step(RowClass::Reply, count);
      const auto chain = [&] {
        for (int i = 0; i < kChain; ++i)
          backend.sample(step, {logits, kRealVocabulary, rows + i, nullptr, tokens});
      };
      fmt::print("{:9.1f}", replayed_us(backend, chain) / kChain);
    }
    fmt::print("\n");
  }
}

}  // namespace
}  // namespace bellows::bench

int main() {
  using namespace bellows;
  test::Rig rig("cuda", 1);
  const StepLimits limits{.reply_rows = kMaxReplyRows};
  rig.set_scratch(rig.backend().sampling_scratch_bytes(test::kRealVocabulary, limits), limits);
  const double bandwidth = rig.backend().measure_read_bandwidth({rig.array<std::byte>(kGiB), kGiB});
  fmt::print("{} reads {:.0f} GB/s\n{:30}", rig.backend().name(), bandwidth / 1e9, "microseconds for rows:");
  for (const int rows : bench::kRowCounts) fmt::print("{:9}", rows);
  fmt::print("\n{:30}", "floor");
  for (const int rows : bench::kRowCounts)
    fmt::print("{:9.1f}", 4e6 * rows * test::kRealVocabulary / bandwidth);
  fmt::print("\n");
  for (const bool peaked : {true, false}) bench::measure(rig, peaked);
}
