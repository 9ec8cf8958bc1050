#include "forward/weights.h"

#include <algorithm>
#include <mutex>

#include "memory/arena.h"

namespace bellows {
namespace {

std::vector<float> floats_of(const StoredMatrix& matrix) {
  std::vector<float> values(static_cast<size_t>(matrix.rows()) * matrix.cols());
  matrix.read_floats(0, values);
  return values;
}

/// Gives each weight its place. Parameters are copied at once; matrices are noted, and loaded together.
class Loader {
 public:
  Loader(Backend& backend, std::span<std::byte> memory) : backend_(backend), arena_(memory) {}

  /// Null if there are no values.
  template <typename T>
  const T* copy(const std::vector<T>& values) {
    if (values.empty()) return nullptr;
    T* device = arena_.take<T>(values.size());
    backend_.load_bytes(device, std::as_bytes(std::span(values)));
    return device;
  }

  /// `linear` must stay where it is until load_matrices().
  void note(const LinearSpec& spec, std::unique_ptr<Linear>& linear) {
    jobs_.push_back({spec, arena_.take_bytes(backend_.weight_bytes(spec)), &linear});
  }

  void place(const Layer& layer, LayerWeights& weights) {
    const LayerSpecs specs = layer_specs(layer);
    if (layer.hyper) weights.hyper = copy_hyper(*layer.hyper);
    weights.mixer_norm = copy(layer.mixer_norm);
    note(specs.mixer_in, weights.mixer_in);
    std::visit([&](const auto& mixer) { weights.mixer = copy_mixer(mixer); }, layer.mixer);
    note(specs.mixer_out, weights.mixer_out);
    weights.feed_forward_norm = copy(layer.feed_forward_norm);
    note(specs.gate_up, weights.gate_up);
    note(specs.down, weights.down);
    if (layer.engram && specs.engram_value) {
      EngramWeights& engram = weights.engram.emplace(EngramWeights{.norm = copy(layer.engram->norm),
                                                                   .gate = copy(layer.engram->gate),
                                                                   .gate_bias = layer.engram->gate_bias});
      note(*specs.engram_value, engram.value);
    }
  }

  void load_matrices(WorkerPool& workers, const Progress& progress) {
    // Biggest first, so that no worker begins the head when the others are nearly done.
    std::ranges::stable_sort(jobs_, std::greater(), [](const Job& job) { return job.memory.size(); });
    size_t total = 0;
    for (const Job& job : jobs_) total += job.memory.size();

    std::mutex mutex;
    size_t done = 0;
    const auto advance = [&](size_t bytes) {
      const std::scoped_lock lock(mutex);
      done += bytes;
      if (progress) progress("Loading weights", done, total);
    };
    advance(0);
    workers.for_each(std::ssize(jobs_), [&](int64_t index, int /*worker*/) {
      const Job& job = jobs_[index];
      *job.linear = backend_.load_linear(job.spec, job.memory);
      advance(job.memory.size());
    });
  }

 private:
  struct Job {
    LinearSpec spec;
    std::span<std::byte> memory;
    std::unique_ptr<Linear>* linear;
  };

  HyperWeights copy_hyper(const HyperConnection& hyper) {
    std::vector<float> dynamic = floats_of(hyper.dynamic);
    for (size_t index = 0; index < dynamic.size(); ++index)
      dynamic[index] *= hyper.norm[index % hyper.norm.size()];
    return {.dynamic = copy(dynamic), .base = copy(hyper.base)};
  }

  DeltaWeights copy_mixer(const DeltaRule& mixer) {
    return {.conv = copy(mixer.conv),
            .decay_up = mixer.decay_up ? copy_as_operand(*mixer.decay_up) : nullptr,
            .decay_rate = copy(mixer.decay_rate),
            .decay_bias = copy(mixer.decay_bias),
            .norm = copy(mixer.norm)};
  }

  AttentionWeights copy_mixer(const Attention& mixer) {
    return {.query_norm = copy(mixer.query_norm),
            .key_norm = copy(mixer.key_norm),
            .index_norm = copy(mixer.index_norm)};
  }

  const void* copy_as_operand(const StoredMatrix& matrix) {
    if (backend_.operand_element_bytes() == sizeof(float)) return copy(floats_of(matrix));
    std::vector<Bf16> values(static_cast<size_t>(matrix.rows()) * matrix.cols());
    matrix.read_bf16(0, values);
    return copy(values);
  }

  Backend& backend_;
  Arena arena_;
  std::vector<Job> jobs_;
};

}  // namespace

Weights load_weights(const Model& model, HeadFormat head, Backend& backend, std::span<std::byte> memory,
                     WorkerPool& workers, const Progress& progress) {
  Loader loader(backend, memory);
  Weights weights;
  weights.layers.resize(model.layers.size());
  for (size_t layer = 0; layer < model.layers.size(); ++layer) {
    loader.place(model.layers[layer], weights.layers[layer]);
  }
  weights.final_norm = loader.copy(model.final_norm);
  loader.note(head_spec(model, head), weights.head);
  loader.load_matrices(workers, progress);
  return weights;
}

}  // namespace bellows
