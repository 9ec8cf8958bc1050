#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace bellows {

enum class DType : uint8_t { F32, F16, BF16, I32, I64 };

size_t dtype_bytes(DType dtype);
std::string_view dtype_name(DType dtype);
constexpr bool is_floating(DType dtype) { return dtype != DType::I32 && dtype != DType::I64; }

/// A named row-major array of a checkpoint. Cheap to copy, safe to read from any thread, and keeps its source
/// alive. Its bytes have no alignment.
class Tensor {
 public:
  /// Fills `out` with the tensor's bytes from `offset` on.
  using Reader = std::function<void(size_t offset, std::span<std::byte> out)>;

  Tensor() = default;
  Tensor(std::string name, DType dtype, std::vector<int64_t> shape, Reader reader);

  /// A tensor that owns a copy of `bytes`.
  static Tensor from_bytes(std::string name, DType dtype, std::vector<int64_t> shape,
                           std::span<const std::byte> bytes);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] const std::vector<int64_t>& shape() const { return shape_; }
  [[nodiscard]] int64_t elements() const;
  [[nodiscard]] size_t bytes() const;

  void read(size_t offset, std::span<std::byte> out) const;

  /// Converts elements from `first` on. The type must be a floating-point one.
  void read_floats(int64_t first, std::span<float> out) const;

 private:
  std::string name_;
  DType dtype_ = DType::F32;
  std::vector<int64_t> shape_;
  std::shared_ptr<const Reader> reader_;
};

}  // namespace bellows
