#include "cli/doctor/scripts.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

#include "arch/read_companions.h"
#include "arch/read_model.h"
#include "arch/synthetic/companions.h"
#include "arch/synthetic/noise.h"
#include "arch/synthetic/synthetic.h"
#include "cli/doctor/workbench.h"
#include "forward/device_model.h"

namespace bellows::doctor {
namespace {

constexpr int kPromptRows = 256;
constexpr int kRows = kMaxReplyRowsPerSequence;

Checkpoint small_checkpoint(const std::string& changes) {
  Json config = synthetic::volundr_32b_config();
  config.merge_patch(Json::parse(R"({
      "image_token_id": 1012, "video_token_id": 1013, "vision_start_token_id": 1009, "vision_end_token_id": 1010,
      "text_config": {
        "vocab_size": 1088, "bos_token_id": 1000, "pad_token_id": 1000, "eos_token_id": 1002,
        "hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 6, "num_key_value_heads": 1,
        "linear_num_key_heads": 1, "linear_num_value_heads": 3, "bcsa_window": 128, "bcsa_topk": 64,
        "mixer_types": ["kda", "bcsa", "attn"], "engram_layers": [0], "engram_rows": 1024, "engram_dim": 64},
      "vision_config": {
        "depth": 2, "hidden_size": 144, "num_heads": 2, "intermediate_size": 272, "out_hidden_size": 256}})"));
  Json& text = config["text_config"];
  text.merge_patch(Json::parse(changes));
  text["num_hidden_layers"] = text["mixer_types"].size();
  return synthetic::make_checkpoint("the small model", std::move(config), synthetic::Build::Mixed);
}

Model describe(const SmallModel& small) {
  Model model = read_model(small_checkpoint(small.changes));
  if (!small.drafts) return model;
  Drafter drafter = read_drafter(synthetic::make_drafter(model), model);
  drafter.layers.resize(1);
  model.drafter = std::make_shared<Drafter>(std::move(drafter));
  model.mtp = std::make_shared<MtpHead>(read_mtp_head(synthetic::make_mtp_head(model), model));
  return model;
}

/// A model that could stay on the device, with the host frames and far cache of one that could not.
MemoryPlan tiered_plan(const Model& model, const SmallModel& small, int sequences, const Backend& backend) {
  const PlanOptions options{.context = small.depth + kPromptRows,
                            .sequences = sequences,
                            .side_context = small.depth + kPromptRows,
                            .prompt_rows = kPromptRows,
                            .reply_rows_per_sequence = kRows,
                            .cache = small.cache};
  MemoryPlan plan = plan_memory(model, options, backend, kGiB);
  plan.host_frames = 2 * plan.caches.peak_frames(options.context);
  set_far_cache(plan, 8 * FarCache::kWays);  // few enough that rows are evicted
  return plan;
}

/// Feeds seeded tokens to a small model.
class Talk {
 public:
  Talk(Backend& backend, WorkerPool& workers, const SmallModel& small, int sequences)
      : small_(small),
        model_(describe(small)),
        device_(model_, tiered_plan(model_, small, sequences, backend), backend, workers,
                {.shortlist_ids = model_.vocabulary / 2, .record_replies = small.records}) {}

  std::unique_ptr<Sequence> begin() {
    auto sequence = std::make_unique<Sequence>(device_.pool());
    while (sequence->position() < small_.depth) {
      prompt({sequence.get()}, std::min(kPromptRows, small_.depth - sequence->position()), false);
    }
    return sequence;
  }

  std::unique_ptr<Sequence> fork(Sequence& sequence) {
    const std::shared_ptr<const SavedPoint> point = device_.save(sequence);
    std::unique_ptr<Sequence> twin = point ? device_.restore(point) : nullptr;
    require(twin != nullptr, "internal error: there is no room for another sequence");
    return twin;
  }

  /// Asking for more room than there is moves all that may go to the host.
  void spill() {
    if (small_.spills) std::ignore = device_.pool().make_room(device_.plan().frames + 1);
  }

  void prompt(const std::vector<Sequence*>& sequences, int rows, bool through_every_layer = true) {
    Batch batch{.row_class = RowClass::Prompt, .wants_logits = through_every_layer};
    for (Sequence* sequence : sequences) batch.add(*sequence, next_tokens(*sequence, rows));
    device_.run(batch);
    for (Sequence* sequence : sequences) sequence->commit(rows);
  }

  /// A bias makes the first `kept` rows right, and those are committed. Returns the logits.
  std::vector<float> reply(const std::vector<Sequence*>& sequences, int rows, int kept,
                           Drafting drafting = {}) {
    Batch batch{.drafting = small_.drafts ? drafting : Drafting{}};
    for (Sequence* sequence : sequences) {
      const std::span<Row> added = batch.add(*sequence, next_tokens(*sequence, rows));
      batch.members.back().drafts = rows - 1;
      for (int row = 0; row + 1 < kept; ++row) {
        added[row].sampling.first_edit = static_cast<int>(batch.edits.size());
        added[row].sampling.edits = 1;
        batch.edits.push_back({.token = added[row + 1].token, .bias = 100});
      }
    }
    note(device_.run(batch));
    for (int member = 0; member < std::ssize(sequences); ++member) {
      note(device_.guesses(member));
      note(device_.guess_logits(member));
    }
    std::vector<float> logits(batch.rows.size() * model_.vocabulary);
    device_.read_logits(0, logits);
    note(logits);
    for (Sequence* sequence : sequences) sequence->commit(kept);
    return logits;
  }

  std::vector<float> finish() {
    require(!small_.spills || device_.far_cache_counters().reads > 0, "no block mean was read from the host");
    return std::move(transcript_);
  }

 private:
  /// Each is a function of its position.
  [[nodiscard]] std::vector<Token> next_tokens(const Sequence& sequence, int count) const {
    const synthetic::Noise noise("text");
    std::vector<Token> tokens(count);
    for (int index = 0; index < count; ++index) {
      tokens[index] = static_cast<Token>(noise.word(sequence.position() + index) % model_.vocabulary);
    }
    return tokens;
  }

  void note(const auto& values) {
    for (const auto value : values) transcript_.push_back(static_cast<float>(value));
  }

  const SmallModel& small_;
  Model model_;
  DeviceModel device_;
  std::vector<float> transcript_;
};

}  // namespace

std::vector<float> converse(Backend& backend, WorkerPool& workers, const SmallModel& model) {
  Talk talk(backend, workers, model, 3);
  const std::unique_ptr<Sequence> first = talk.begin();
  talk.spill();
  talk.reply({first.get()}, 1, 1, {.mtp_steps = 1, .whole_vocabulary = true});
  const std::unique_ptr<Sequence> second = talk.fork(*first);
  talk.prompt({second.get()}, 70);
  talk.spill();

  const std::vector both{first.get(), second.get()};
  talk.reply(both, kRows, 3, {.drafter = true, .mtp_steps = 2});
  talk.reply(both, 3, 2, {.drafter = true, .whole_vocabulary = true});
  talk.prompt(both, 9);
  talk.reply(both, 1, 1);
  return talk.finish();
}

bool rows_are_independent(Backend& backend, WorkerPool& workers, const SmallModel& model) {
  constexpr int kMostSequences = kMaxReplyRows / kRows;
  Talk talk(backend, workers, model, kMostSequences + 1);
  const std::unique_ptr<Sequence> origin = talk.begin();
  std::vector<float> alone;
  for (const std::unique_ptr<Sequence> twin = talk.fork(*origin); twin->position() < model.depth + kRows;) {
    const std::vector<float> logits = talk.reply({twin.get()}, 1, 1);
    alone.insert(alone.end(), logits.begin(), logits.end());
  }
  return std::ranges::all_of(std::array{1, 2, 3, 6, 8, 11, kMostSequences}, [&](int count) {
    std::vector<std::unique_ptr<Sequence>> twins;
    std::vector<Sequence*> members;
    std::vector<float> expected;
    while (std::ssize(members) < count) {
      members.push_back(twins.emplace_back(talk.fork(*origin)).get());
      expected.insert(expected.end(), alone.begin(), alone.end());
    }
    return talk.reply(members, kRows, 1) == expected;
  });
}

void draw_tokens(Backend& backend) {
  constexpr int kVocabulary = 248'320;
  constexpr int kCandidates = 248'077;
  std::vector<RowSampling> rows;
  for (RowSampling row : {RowSampling{},
                          {.temperature = 1},
                          {.temperature = 1, .top_k = 20, .top_p = 0.95F},
                          {.temperature = 0.7F, .top_k = 3000},
                          {.temperature = 1, .top_p = 0.8F},
                          {.temperature = 1.2F, .min_p = 0.01F}}) {
    for (int variant = 0; variant < 4; ++variant) {
      row.seed = rows.size();
      row.edits = variant % 2;
      row.mask = variant / 2 - 1;
      rows.push_back(row);
    }
  }
  // With so long a tail, a few tokens hold most of the weight, and the last bit of exp decides no draw.
  const synthetic::Noise noise("logits");
  std::vector<float> logits(rows.size() * kVocabulary);
  for (size_t index = 0; index < logits.size(); ++index) logits[index] = -1.5F * std::log(noise.unit(index));
  std::vector<uint32_t> mask(mask_words(kVocabulary));
  for (size_t word = 0; word < mask.size(); ++word) mask[word] = static_cast<uint32_t>(noise.word(word));

  Workbench bench(backend);
  const auto count = static_cast<int>(rows.size());
  const StepLimits limits{.reply_rows = count, .sequences = count};
  backend.set_scratch(bench.bytes(backend.sampling_scratch_bytes(kVocabulary, limits)), limits);
  backend.sample(bench.step(RowClass::Reply, count),
                 {.logits = {bench.upload(logits), kVocabulary},
                  .candidates = kCandidates,
                  .rows = bench.upload(rows),
                  .edits = bench.upload(std::vector<LogitEdit>{{.token = 7, .bias = 20}}),
                  .tokens = bench.upload(std::vector<Token>(count, -1)),
                  .masks = bench.upload(mask)});
}

void encode_image(Backend& backend, WorkerPool& workers) {
  constexpr int kHeight = 9 * kImageTokenSide;
  constexpr int kWidth = 11 * kImageTokenSide;
  const Checkpoint checkpoint = small_checkpoint("{}");
  const auto tower = read_vision_tower(checkpoint, read_model(checkpoint));
  const synthetic::Noise noise("image");
  std::vector<uint8_t> pixels(size_t{kHeight} * kWidth * kImageChannels);
  for (size_t index = 0; index < pixels.size(); ++index)
    pixels[index] = static_cast<uint8_t>(noise.word(index));
  Workbench bench(backend);
  VisionPass(*tower, backend, workers).encode({kHeight, kWidth, pixels}, bench.bytes(64 * kMiB));
}

}  // namespace bellows::doctor
