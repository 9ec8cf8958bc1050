// The fast CPU backend stands in for a GPU: sound as it is, and then with one op spoiled at a time.

#include "cli/doctor/doctor.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/cuda_backend.h"
#include "cli/doctor/report.h"
#include "cli/doctor/scripts.h"
#include "cli/doctor/tape.h"

namespace bellows::doctor {
namespace {

using Names = std::vector<std::string>;
using Fault = std::function<void(const FinishedOp&, const Output&, std::vector<float>&)>;

/// A fault changes an op's outputs before anything else sees them.
class Spoiled : public OpWatcher {
 public:
  Spoiled(Backend& inner, Fault fault)
      : OpWatcher(inner,
                  [this, &inner, fault = std::move(fault)](const FinishedOp& op) {
                    for (const Output& output : op.outputs) {
                      const std::vector<float> sound = read_output(inner, reader_, output);
                      std::vector<float> values = sound;
                      fault(op, output, values);
                      if (values != sound) write_output(inner, reader_, output, values);
                    }
                  }),
        reader_(inner) {}

 private:
  Reader reader_;
};

/// Makes numbers 5% too large, and moves ids by one.
Fault skew(const std::string& kernel) {
  return [kernel](const FinishedOp& op, const Output& output, std::vector<float>& values) {
    if (op.kernel != kernel) return;
    const bool ids = output.kind == Output::Kind::Ids || output.kind == Output::Kind::IdSets;
    for (int index = 0; index < std::ssize(values); ++index) {
      if (output.defined && !output.defined(index / output.width, index % output.width)) continue;
      values[index] = ids ? values[index] + 1 : values[index] * 1.05F;
    }
  };
}

class Doctor : public testing::Test {
 protected:
  Outcome run(const std::string& name, Backend& subject) {
    const auto check = std::ranges::find(checks, name, &Check::name);
    require(check != checks.end(), "there is no check {}", name);
    return run_check(*check, subject);
  }

  Names failures(const std::string& name, Fault fault) {
    Spoiled spoiled(*fast, std::move(fault));
    return run(name, spoiled).findings.failed;
  }

  /// Spoils each kernel that the script reaches in turn, and returns their ops.
  std::set<std::string> expect_each_to_be_named(const Script& script) {
    const Tape tape(*exact, script);
    Findings sound;
    tape.check(*fast, sound);
    EXPECT_EQ(sound.failed, Names{});
    std::set<std::string> ops;
    for (const Finding& finding : sound.kernels) {
      Spoiled spoiled(*fast, skew(finding.kernel));
      Findings findings;
      tape.check(spoiled, findings);
      EXPECT_EQ(findings.failed, Names{finding.kernel});
      ops.insert(finding.kernel.substr(0, finding.kernel.find(',')));
    }
    return ops;
  }

  WorkerPool workers{2};
  std::unique_ptr<Backend> exact = make_cpu_backend(Precision::Exact, workers);
  std::unique_ptr<Backend> fast = make_cpu_backend(Precision::Fast, workers);
  std::vector<Check> checks = all_checks(*exact, workers);
};

TEST_F(Doctor, PassesASoundBackend) {
  Report report;
  for (const Check& check : checks) {
    // That one would take a CPU minutes, and differs from the other products only in size.
    if (check.name != "products, full size") report.outcomes.push_back(run_check(check, *fast));
  }
  EXPECT_TRUE(report.passed()) << as_text(report);
}

TEST_F(Doctor, NamesEachSpoiledOpOfAModelAndNoOther) {
  const SmallModel model{.changes = R"({"num_attention_heads": 1, "bcsa_window": 16, "bcsa_topk": 8})",
                         .drafts = true,
                         .spills = false};
  EXPECT_EQ(expect_each_to_be_named([&](Backend& backend) { converse(backend, workers, model); }),
            (std::set<std::string>{"project",
                                   "project_gated",
                                   "hand_over",
                                   "norm",
                                   "cross_boundary",
                                   "delta_rule",
                                   "store_keys",
                                   "select_blocks",
                                   "attend (far field)",
                                   "attend (dense)",
                                   "attend (window)",
                                   "sample",
                                   "drafting.tap",
                                   "drafting.accept",
                                   "drafting.embed",
                                   "drafting.convolve",
                                   "drafting.add_convolved",
                                   "drafting.join",
                                   "drafting.score_listed",
                                   "drafting.rank",
                                   "drafting.select",
                                   "drafting.extend"}));
}

TEST_F(Doctor, NamesEachSpoiledOpOfTheTowerAndNoOther) {
  EXPECT_EQ(expect_each_to_be_named([&](Backend& backend) { encode_image(backend, workers); }),
            (std::set<std::string>{"vision.cut_patches", "vision.write_positions", "vision.layer_norm",
                                   "vision.affine", "vision.rotate", "vision.attend"}));
}

TEST_F(Doctor, NamesASpoiledProductOrDraw) {
  const std::string check = "products, 3 bits in groups of 64";
  for (const std::string kernel : {"project, reply rows", "project_gated, prompt rows"}) {
    EXPECT_EQ(failures(check, skew(kernel)), Names{kernel});
  }
  const Fault last_bit = [](const FinishedOp& op, const Output& output, std::vector<float>& values) {
    if (op.kernel == "project, reply rows" && output.rows == 77)
      values.back() = std::nextafter(values.back(), 99.0F);
  };
  EXPECT_EQ(failures(check, last_bit), Names{"project, same bits for 1 to 128 rows"});
  EXPECT_EQ(failures("sampling", skew("sample, reply rows")), Names{"sample, reply rows"});
}

TEST_F(Doctor, SeesCachesThatWereWrittenWrongly) {
  struct WrongKeys : Spoiled {
    using Spoiled::Spoiled;
    void store_keys(const StepView& step, const AttentionOp& op) override {
      AttentionOp wrong = op;
      wrong.weights.key_norm = op.weights.query_norm;
      Spoiled::store_keys(step, wrong);
    }
  } subject(*fast, skew("nothing"));
  Findings findings;
  Tape(*exact, [&](Backend& backend) {
    converse(backend, workers, {.spills = false});
  }).check(subject, findings);
  ASSERT_FALSE(findings.failed.empty());
  for (const std::string& kernel : findings.failed) EXPECT_TRUE(kernel.starts_with("attend")) << kernel;
}

TEST_F(Doctor, SeesEachBrokenIdentity) {
  struct Fickle : Spoiled {
    using Spoiled::Spoiled;
    // Padding occurs only in recorded steps. Both faults are far too small for a tolerance to see.
    void norm(const StepView& step, const NormOp& op) override {
      NormOp wrong = op;
      if (step.row_sequence[step.rows - 1] < 0) wrong.eps = 1e-4F;
      Spoiled::norm(step, wrong);
    }
    // Zeros, since a frame that was never written holds arbitrary bits.
    void copy_aside(std::span<const Copy> copies) override {
      for (const Copy& each : copies) fill_with_zeros({static_cast<std::byte*>(each.to), each.bytes});
    }
  } subject(*fast, skew("nothing"));
  EXPECT_EQ(run("identities", subject).findings.failed,
            (Names{"blocks on the host, same bits", "graph replay, same bits",
                   "steps of 1 to 128 rows, same bits"}));
}

TEST_F(Doctor, ReportsTheKernelThatFailedOrCrashed) {
  Spoiled wrong(*fast, skew("vision.rotate"));
  Spoiled crashing(*fast, [](const FinishedOp& op, const Output&, std::vector<float>&) {
    if (op.kernel == "vision.attend") throw DeviceLost("an illegal address");
  });
  const Report report{.outcomes = {run("vision", wrong), run("vision", crashing)}};
  EXPECT_FALSE(report.outcomes[0].passed() || report.outcomes[1].passed() || report.passed());
  const std::string text = as_text(report);
  const std::string json = as_json(report);
  for (const char* part : {"FAILED", "vision.rotate: error 0.05", "at vision.attend: an illegal address"}) {
    EXPECT_NE(text.find(part), std::string::npos) << text;
  }
  EXPECT_NE(json.find(R"("passed":false,"failed":["vision.rotate"])"), std::string::npos) << json;
}

TEST(DoctorsMeasure, SeesOneBadElementAmongMany) {
  const std::vector<float> expected(100'000, 1);
  std::vector<float> actual = expected;
  EXPECT_EQ(relative_error(actual, expected, 100), 0);
  for (const float bad : {0.0F, NAN, INFINITY}) {
    actual[12'345] = bad;
    EXPECT_GT(relative_error(actual, expected, 100), kChain);
  }
}

TEST(DoctorCommand, PassesOnAGpuAndRefusesWithoutOne) {
  if (cuda_device_present()) {
    EXPECT_EQ(run_doctor({}), 0);
  } else {
    EXPECT_THROW(run_doctor({}), Error);
  }
}

}  // namespace
}  // namespace bellows::doctor
