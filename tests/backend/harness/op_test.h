#pragma once

// An op test runs the same code on a fast backend and on the exact one:
//
//   using Norm = OpTest;
//   INSTANTIATE_TEST_SUITE_P(, Norm, fast_backends(), backend_name);
//
//   TEST_P(Norm, MatchesExact) { EXPECT_TRUE(within(run(fast()), run(exact()), kBf16Result)); }
//
// --gtest_filter='*/cuda' picks one backend, and '-*Real*' leaves out the large shapes.

#include <gtest/gtest.h>

#include <optional>
#include <string>

#include "backend/cuda/cuda_backend.h"
#include "backend/harness/pages.h"
#include "backend/harness/real_shapes.h"
#include "backend/harness/rig.h"
#include "backend/harness/values.h"

namespace bellows::test {

class OpTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (on_cuda() && !cuda_device_present()) GTEST_SKIP() << "needs a GPU and a build with CUDA";
  }

  void TearDown() override {
    if (fast_) fast_->check_guards();
    if (exact_) exact_->check_guards();
  }

  [[nodiscard]] static bool on_cuda() { return GetParam() == "cuda"; }

  /// The backend under test.
  Rig& fast() { return fast_ ? *fast_ : fast_.emplace(GetParam()); }
  Rig& exact() { return exact_ ? *exact_ : exact_.emplace("exact"); }

 private:
  std::optional<Rig> fast_;
  std::optional<Rig> exact_;
};

inline auto fast_backends() { return testing::Values("cpu", "cuda"); }

/// For tests that judge by a formula, and so can judge the exact backend too.
inline auto every_backend() { return testing::Values("exact", "cpu", "cuda"); }

inline std::string backend_name(const testing::TestParamInfo<std::string>& info) { return info.param; }

inline testing::AssertionResult passes_unless(const std::string& fault) {
  return fault.empty() ? testing::AssertionSuccess() : testing::AssertionFailure() << fault;
}

inline testing::AssertionResult within(const Values& actual, const Values& expected,
                                       const Tolerance& tolerance) {
  return passes_unless(find_mismatch(actual, expected, tolerance));
}

inline testing::AssertionResult same_bits(const Values& actual, const Values& expected) {
  return passes_unless(find_different_bits(actual, expected));
}

}  // namespace bellows::test
