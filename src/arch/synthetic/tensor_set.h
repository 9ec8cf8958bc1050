#pragma once

#include <string>
#include <vector>

#include "arch/synthetic/noise.h"
#include "arch/synthetic/synthetic.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/listed_formats.h"

namespace bellows::synthetic {

/// A linear layer. Inputs of unit rms give outputs of rms `gain`, except in the silent rows, which come
/// first.
struct LinearSpec {
  int rows = 0;
  int cols = 0;
  float gain = 1;
  int silent_rows = 0;
};

/// Collects the tensors of a synthetic checkpoint. A tensor's name seeds its contents.
class TensorSet {
 public:
  explicit TensorSet(Build build) : build_(build) {}

  void add_bf16(const std::string& name, std::vector<int64_t> shape, Fill fill);

  /// For small parameters.
  void add_values(const std::string& name, std::vector<int64_t> shape, std::function<float(size_t)> value);
  void add_uniform(const std::string& name, std::vector<int64_t> shape, float centre, float spread);

  /// Adds `name`.weight, which is BF16 in every build.
  void add_dense(const std::string& name, const LinearSpec& linear);

  /// Adds a linear layer in the build's own format.
  void add_linear(const std::string& name, const LinearSpec& linear);

  /// The true types, in the mixed build.
  [[nodiscard]] const ListedFormats& listed_formats() const { return listed_; }
  Checkpoint::Tensors take() { return std::move(tensors_); }

 private:
  void add(const std::string& name, DType dtype, std::vector<int64_t> shape, Fill fill);
  WeightFormat choose_mixed_format(const std::string& name, const LinearSpec& linear);

  Build build_;
  Checkpoint::Tensors tensors_;
  ListedFormats listed_;
  double excess_bits_ = 0;  // of the packed matrices so far, over the mixed build's average
};

}  // namespace bellows::synthetic
