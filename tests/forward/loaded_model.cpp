#include "forward/loaded_model.h"

#include <algorithm>
#include <random>

#include "arch/read_model.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/cuda_backend.h"
#include "checkpoint/safetensors.h"

namespace bellows::test {

std::unique_ptr<Backend> make_backend(std::string_view name, WorkerPool& workers) {
  if (name == "cuda") return make_cuda_backend();
  return make_cpu_backend(name == "exact" ? Precision::Exact : Precision::Fast, workers);
}

LoadedModel::LoadedModel(std::string_view backend, const std::filesystem::path& folder,
                         const Options& options)
    : model_(read_model(open_safetensors_folder(folder))), backend_(make_backend(backend, workers_)) {
  MemoryPlan plan = plan_memory(model_, options.plan, *backend_, backend_->memory().free);
  if (options.frames) plan.frames = options.frames(plan.caches);
  device_model_ = std::make_unique<DeviceModel>(
      model_, plan, *backend_, workers_,
      DeviceModelOptions{.candidates = options.candidates, .record_replies = backend != "exact"});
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

void OnEachBackend::SetUp() {
  if (GetParam() == "cuda" && !cuda_device_present()) GTEST_SKIP() << "needs a GPU and a build with CUDA";
}

}  // namespace bellows::test
