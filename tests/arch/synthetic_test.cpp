#include "arch/synthetic/synthetic.h"

#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include <cmath>
#include <map>
#include <random>

#include "arch/inventory.h"
#include "arch/read_model.h"
#include "arch/synthetic/indexer.h"
#include "checkpoint/listed_formats.h"
#include "checkpoint/refusal.h"
#include "text/text_model.h"

namespace bellows::synthetic {
namespace {

std::vector<const StoredMatrix*> packed_matrices(const Model& model) {
  std::vector<const StoredMatrix*> packed;
  for (const Layer& layer : model.layers) {
    for (const StoredMatrix* matrix : layer_matrices(layer)) {
      if (matrix->format().packed()) packed.push_back(matrix);
    }
  }
  return packed;
}

size_t stored_bytes(const Checkpoint& checkpoint) {
  size_t bytes = 0;
  for (const auto& [name, tensor] : checkpoint.tensors()) bytes += tensor.bytes();
  return bytes;
}

TEST(Synthetic, HasThePublishedSizes) {
  const Checkpoint bf16 = make_checkpoint("volundr-32b-bf16");
  EXPECT_EQ(bf16.tensors().size(), 1434U + 333U);
  EXPECT_EQ(stored_bytes(bf16), 2 * 32'688'700'242U);
  EXPECT_TRUE(packed_matrices(read_model(bf16)).empty());

  constexpr size_t kStatedShapes = size_t{558} * 2 * sizeof(int64_t);
  const Checkpoint int4 = make_checkpoint("volundr-32b-int4");
  EXPECT_EQ(stored_bytes(int4), 24'637'703'844U + kStatedShapes);
  EXPECT_EQ(packed_matrices(read_model(int4)).size(), 558U);
  EXPECT_EQ(stored_bytes(make_checkpoint("volundr-32b-mixed")), 25'066'542'756U + kStatedShapes);
  EXPECT_TRUE(test::refuses([] { make_checkpoint("volundr-7b"); }, "choose synth:volundr-32b-mixed"));
}

TEST(Synthetic, MixesSixTypesToThePublishedAverage) {
  const Model model = read_model(make_checkpoint("volundr-32b-mixed"));
  std::map<std::string, int> counts;
  double bits = 0;
  double weights = 0;
  for (const StoredMatrix* matrix : packed_matrices(model)) {
    ++counts[format_name(matrix->format())];
    bits += 8 * static_cast<double>(matrix->format().bytes(matrix->rows(), matrix->cols()));
    weights += static_cast<double>(matrix->rows()) * matrix->cols();
  }
  EXPECT_NEAR(bits / weights, 2.82, 0.005);
  EXPECT_EQ(counts.size(), 6U);
  for (const auto& [type, count] : counts) EXPECT_GE(count, 20) << type;
  const auto differs = [](const Layer& layer) {
    return layer.feed_forward.gate.format() != layer.feed_forward.up.format();
  };
  EXPECT_GT(std::ranges::count_if(model.layers, differs), 36);
}

TEST(Synthetic, WeightsFitTheirTypesAndKeepTheVariance) {
  for (const std::string_view name : {"volundr-32b-mixed", "volundr-32b-int4", "volundr-32b-bf16"}) {
    for (const Layer& layer : read_model(make_checkpoint(name)).layers) {
      const StoredMatrix& matrix = layer.feed_forward.up;
      constexpr int kRows = 4;
      std::vector<float> values(static_cast<size_t>(kRows) * matrix.cols());
      matrix.read_floats(matrix.rows() - kRows, values);
      double sum = 0;
      double squares = 0;
      for (const double value : values) {
        sum += value;
        squares += value * value;
      }
      ASSERT_NEAR(squares / kRows, 1, 0.1) << matrix.name();
      ASSERT_LT(std::abs(sum) / std::sqrt(squares), 12) << matrix.name();
    }
  }
}

TEST(Synthetic, AnyRangeOfATensorHoldsTheSameBytes) {
  const Checkpoint first = make_checkpoint("volundr-32b-mixed");
  const Checkpoint second = make_checkpoint("volundr-32b-mixed");
  std::mt19937_64 random(3);
  for (const auto& [name, tensor] : first.tensors()) {
    std::vector<std::byte> whole(std::min<size_t>(tensor.bytes(), 24'000));
    const size_t start = random() % (tensor.bytes() - whole.size() + 1);
    tensor.read(start, whole);
    const size_t skipped = random() % whole.size();
    std::vector<std::byte> part(1 + random() % (whole.size() - skipped));
    second.tensors().at(name).read(start + skipped, part);
    ASSERT_TRUE(std::equal(part.begin(), part.end(), &whole[skipped])) << name;
  }
}

TEST(Synthetic, HasATokenizerOfTheRealSizeAndATemplate) {
  const TextModel text = TextModel::load(make_checkpoint("volundr-32b-int4").documents());
  EXPECT_EQ(text.tokenizer().size(), 248'077);
  EXPECT_EQ(text.raw_prompt("<|agens_start|>!<|call|><|/think|><|agens_end|>").tokens,
            (std::vector<Token>{248'045, 0, 248'058, 248'069, 248'046}));
  EXPECT_EQ(text.raw_prompt(" and").tokens.size(), 1U);
  const ChatRequest request{.messages = read_messages(Json::parse(R"([{"role": "user", "content": "Hi"}])"))};
  EXPECT_EQ(text.chat_prompt(request).tokens.front(), 248'045);
}

TEST(Synthetic, NoLayerWritesToTheIndexersChannels) {
  const Model model = read_model(make_checkpoint("volundr-32b-mixed"));
  const Layer& layer = model.layers[2];
  ASSERT_TRUE(layer.engram);
  for (const StoredMatrix& output :
       {layer.feed_forward.down, std::get<DeltaRule>(layer.mixer).output, layer.engram->value,
        std::get<Attention>(model.layers[3].mixer).output}) {
    std::vector<float> row(output.cols());
    output.read_floats(kIndexChannels - 1, row);
    EXPECT_EQ(std::ranges::count(row, 0.0F), output.cols()) << output.name();
    output.read_floats(kIndexChannels, row);
    EXPECT_LT(std::ranges::count(row, 0.0F), output.cols() / 2) << output.name();
  }
}

}  // namespace
}  // namespace bellows::synthetic
