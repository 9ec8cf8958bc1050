#include "forward/loaded_model.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "arch/read_companions.h"
#include "arch/read_model.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/cuda_backend.h"
#include "checkpoint/safetensors.h"

namespace bellows::test {
namespace {

Model with_draft_models(Model model, const LoadedModel::Options& options) {
  if (!options.drafter.empty()) {
    model.drafter = std::make_shared<Drafter>(read_drafter(open_safetensors_folder(options.drafter), model));
  }
  if (!options.mtp.empty()) {
    model.mtp = std::make_shared<MtpHead>(read_mtp_head(open_safetensors_folder(options.mtp), model));
  }
  return model;
}

}  // namespace

std::unique_ptr<Backend> make_backend(std::string_view name, WorkerPool& workers) {
  if (name.starts_with("cuda")) return make_cuda_backend();
  return make_cpu_backend(name.starts_with("exact") ? Precision::Exact : Precision::Fast, workers);
}

LoadedModel::LoadedModel(std::string_view backend, const std::filesystem::path& folder,
                         const Options& options)
    : LoadedModel(backend, read_model(open_safetensors_folder(folder)), options) {}

LoadedModel::LoadedModel(std::string_view backend, Model model, const Options& options, int threads)
    : model_(with_draft_models(std::move(model), options)),
      workers_(threads),
      backend_(make_backend(backend, workers_)) {
  PlanOptions wanted = options.plan;
  if (backend.find("_x") != std::string_view::npos) wanted.ranks = backend.back() - '0';
  MemoryPlan plan = plan_memory(model_, wanted, *backend_,
                                options.budget > 0 ? options.budget : backend_->memory().free / wanted.ranks);
  if (options.frames) plan.frames = options.frames(plan.caches);
  if (options.host_frames > 0) plan.host_frames = options.host_frames;
  if (options.far_cache_slots > 0) set_far_cache(plan, options.far_cache_slots, options.far_cache_borrows);
  device_model_ =
      std::make_unique<DeviceModel>(model_, plan, *backend_, workers_,
                                    DeviceModelOptions{.candidates = options.candidates,
                                                       .first_added_token = options.first_added_token,
                                                       .shortlist_ids = options.shortlist_ids,
                                                       .record_replies = !backend.starts_with("exact")});
}

std::vector<std::vector<float>> LoadedModel::logits_of(Batch batch) {
  batch.wants_logits = true;
  device_model_->run(batch);
  std::vector<std::vector<float>> logits;
  int first_row = 0;
  for (const Batch::Member& member : batch.members) {
    device_model_->read_logits(first_row,
                               logits.emplace_back(static_cast<size_t>(member.rows) * model_.vocabulary));
    first_row += member.rows;
  }
  return logits;
}

std::vector<float> LoadedModel::feed(Sequence& sequence, RowClass row_class, std::span<const Token> tokens,
                                     int step) {
  std::vector<float> all;
  while (!tokens.empty()) {
    const int rows = std::min(step, static_cast<int>(tokens.size()));
    Batch batch{.row_class = row_class};
    batch.add(sequence, tokens.first(rows));
    const std::vector<float> logits = logits_of(std::move(batch)).front();
    all.insert(all.end(), logits.begin(), logits.end());
    sequence.commit(rows);
    tokens = tokens.subspan(rows);
  }
  return all;
}

std::vector<Token> random_tokens(int count, int vocabulary, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(random() % vocabulary);
  return tokens;
}

testing::AssertionResult same_bits(std::span<const float> actual, std::span<const float> expected) {
  if (actual.empty() || actual.size() != expected.size())
    return testing::AssertionFailure() << "sizes differ";
  for (size_t index = 0; index < actual.size(); ++index) {
    if (!std::isfinite(actual[index]) ||
        std::bit_cast<uint32_t>(actual[index]) != std::bit_cast<uint32_t>(expected[index])) {
      return testing::AssertionFailure() << "value " << index << " of " << actual.size() << ": "
                                         << actual[index] << " is not " << expected[index];
    }
  }
  return testing::AssertionSuccess();
}

void OnEachBackend::SetUp() {
  if (GetParam().starts_with("cuda") && !cuda_device_present())
    GTEST_SKIP() << "needs a GPU and a build with CUDA";
}

}  // namespace bellows::test
