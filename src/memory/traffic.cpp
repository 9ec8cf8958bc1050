#include "memory/traffic.h"

namespace bellows {
namespace {

size_t bytes_of(const Stream& stream, int rows) { return static_cast<size_t>(rows) * stream.row_bytes; }

size_t cache_traffic(const Layer& layer, const LayerCache& layer_cache, int position) {
  if (const auto* delta = std::get_if<DeltaRule>(&layer.mixer)) {
    return 2 * bytes_of(std::get<DeltaCache>(layer_cache).state, delta->shape.value_heads);
  }
  const AttentionShape& shape = std::get<Attention>(layer.mixer).shape;
  const auto& cache = std::get<AttentionCache>(layer_cache);
  const int far_blocks = shape.far_blocks(position);
  return bytes_of(cache.tokens, position + 1 - shape.window_start(position)) +
         bytes_of(cache.index_blocks, far_blocks) +
         bytes_of(cache.blocks, std::min(far_blocks, shape.top_blocks));
}

}  // namespace

size_t decode_traffic(const Model& model, const MemoryPlan& plan, int position, int sequences) {
  const Streaming& streaming = plan.streaming;
  size_t bytes = plan.weight_bytes - Streaming::kPlaces * streaming.place_bytes + streaming.host_bytes;
  for (size_t layer = 0; layer < model.layers.size(); ++layer) {
    bytes += sequences * cache_traffic(model.layers[layer], plan.caches.layers[layer], position);
  }
  return bytes;
}

}  // namespace bellows
