// Weights that pass through the device give the bits of those that stay there.

#include <utility>

#include "forward/loaded_model.h"
#include "support/test_data.h"

namespace bellows::test {
namespace {

class StreamedWeights : public OnEachBackend {
 protected:
  static LoadedModel load(size_t budget) {
    const PlanOptions plan{
        .context = 512, .prompt_rows = 64, .stream_weights = true, .host_limit = 64 * kMiB};
    return {GetParam(), data_path("golden/tiny-mixed"), {.plan = plan, .budget = budget}};
  }

  /// Of prompt rows and then of recorded reply rows, after a step that stops at the last layer's cache.
  static std::vector<float> logits(LoadedModel& model) {
    const std::vector<Token> tokens = random_tokens(200, model->vocabulary(), 1);
    const std::span all(tokens);
    Sequence sequence(model->pool());
    Batch batch{.row_class = RowClass::Prompt};
    batch.add(sequence, all.first(64));
    model->run(batch);
    sequence.commit(64);

    std::vector<float> values = model.feed(sequence, RowClass::Prompt, all.subspan(64, 128), 64);
    const std::vector<float> reply = model.feed(sequence, RowClass::Reply, all.subspan(192), 1);
    values.insert(values.end(), reply.begin(), reply.end());
    return values;
  }
};

INSTANTIATE_TEST_SUITE_P(, StreamedWeights, testing::Values("cpu", "cuda"), name_of_backend);

TEST_P(StreamedWeights, GiveTheSameBitsHoweverManyLayersStream) {
  LoadedModel resident = load(0);
  const std::vector<float> expected = logits(resident);
  ASSERT_TRUE(resident->plan().streaming.layers.empty());

  size_t budget = resident->plan().budgeted_bytes() - 1;
  int counts = 0;
  for (size_t streamed = 0; streamed < resident.description().layers.size();) {
    LoadedModel model = load(budget);
    EXPECT_TRUE(same_bits(logits(model), expected)) << "within " << budget << " bytes";
    budget = model->plan().budgeted_bytes() - 1;
    const size_t now = model->plan().streaming.layers.size();
    counts += std::exchange(streamed, now) < now ? 1 : 0;
  }
  EXPECT_GE(counts, 2);
}

}  // namespace
}  // namespace bellows::test
