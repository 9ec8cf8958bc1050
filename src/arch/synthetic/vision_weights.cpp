#include <cmath>

#include "arch/synthetic/weights.h"

namespace bellows::synthetic {
namespace {

constexpr float kBiasSpread = 0.05F;

void add_affine(TensorSet& tensors, const std::string& name, const LinearSpec& linear) {
  tensors.add_dense(name, linear);
  tensors.add_uniform(name + ".bias", {linear.rows}, 0, kBiasSpread);
}

void add_layer_norm(TensorSet& tensors, const std::string& name, int width) {
  tensors.add_uniform(name + ".weight", {width}, 1, 0.1F);
  tensors.add_uniform(name + ".bias", {width}, 0, kBiasSpread);
}

void add_patch_embedding(const Config& vision, TensorSet& tensors, const std::string& name, int width) {
  const int channels = vision.integer("in_channels", Config::kCount);
  const int frames = vision.integer("temporal_patch_size", Config::kCount);
  const int side = vision.integer("patch_size", Config::kCount);
  const auto rms = static_cast<float>(1 / (side * std::sqrt(channels * frames)));
  tensors.add_bf16(name + ".weight", {width, channels, frames, side, side}, random_values(Noise(name), rms));
  tensors.add_uniform(name + ".bias", {width}, 0, kBiasSpread);
}

}  // namespace

void add_vision_tower(const Config& vision, TensorSet& tensors) {
  const std::string prefix = "model.visual.";
  const int width = vision.integer("hidden_size", Config::kWidth);
  const int inner = vision.integer("intermediate_size", Config::kWidth);
  const int merge = vision.integer("spatial_merge_size", {1, 8});
  const int merged = width * merge * merge;

  add_patch_embedding(vision, tensors, prefix + "patch_embed.proj", width);
  tensors.add_dense(prefix + "pos_embed",
                    {vision.integer("num_position_embeddings", Config::kRows), width, 4});
  const int depth = vision.integer("depth", Config::kCount);
  for (int index = 0; index < depth; ++index) {
    const std::string block = prefix + "blocks." + std::to_string(index) + ".";
    add_layer_norm(tensors, block + "norm1", width);
    add_affine(tensors, block + "attn.qkv", {3 * width, width});
    add_affine(tensors, block + "attn.proj", {width, width, 0.5F});
    add_layer_norm(tensors, block + "norm2", width);
    add_affine(tensors, block + "mlp.linear_fc1", {inner, width});
    add_affine(tensors, block + "mlp.linear_fc2", {width, inner, 0.5F});
  }
  add_layer_norm(tensors, prefix + "merger.norm", width);
  add_affine(tensors, prefix + "merger.linear_fc1", {merged, merged});
  add_affine(tensors, prefix + "merger.linear_fc2",
             {vision.integer("out_hidden_size", Config::kWidth), merged});
}

}  // namespace bellows::synthetic
