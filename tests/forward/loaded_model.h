#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "forward/device_model.h"

namespace bellows::test {

/// `name` is "exact", "cpu" or "cuda". With a suffix such as "_x2", that many ranks will share the backend.
std::unique_ptr<Backend> make_backend(std::string_view name, WorkerPool& workers);

/// A checkpoint on a backend. Reply steps are padded and recorded, except on the exact one.
class LoadedModel {
 public:
  struct Options {
    PlanOptions plan;
    int candidates = 0;
    /// If set, says how many frames the pool has.
    std::function<int(const CacheLayout&)> frames;
    /// If above 0, these two replace the plan's.
    int host_frames = 0;
    int far_cache_slots = 0;
    bool far_cache_borrows = false;
    size_t budget = 0;              // 0: all that the device has free
    std::filesystem::path drafter;  // folders, or empty
    std::filesystem::path mtp;
    int first_added_token = 0;
    int shortlist_ids = Shortlist::kLowIds;
  };

  LoadedModel(std::string_view backend, const std::filesystem::path& folder, const Options& options);
  LoadedModel(std::string_view backend, Model model, const Options& options, int threads = 2);

  DeviceModel& operator*() { return *device_model_; }
  DeviceModel* operator->() { return device_model_.get(); }
  [[nodiscard]] const Model& description() const { return model_; }

  /// Runs the batch, and returns each member's logits. Commits nothing.
  std::vector<std::vector<float>> logits_of(Batch batch);

  /// Runs and commits `tokens` in steps of `step` rows, and returns their logits.
  std::vector<float> feed(Sequence& sequence, RowClass row_class, std::span<const Token> tokens, int step);

 private:
  Model model_;
  WorkerPool workers_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<DeviceModel> device_model_;
};

std::vector<Token> random_tokens(int count, int vocabulary, unsigned seed);

/// Also fails if there are none, or one is not finite.
testing::AssertionResult same_bits(std::span<const float> actual, std::span<const float> expected);

/// A test for each backend: INSTANTIATE_TEST_SUITE_P(, Suite, model_backends(), name_of_backend).
class OnEachBackend : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;
};

inline auto model_backends() { return testing::Values("exact", "cpu", "cuda"); }
inline auto split_backends() { return testing::Values("cpu_x2", "cuda_x2"); }
inline std::string name_of_backend(const testing::TestParamInfo<std::string>& info) { return info.param; }

}  // namespace bellows::test
