#include "checkpoint/tensor.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "base/error.h"
#include "base/numeric.h"

namespace bellows {
namespace {

float half_to_float(uint16_t half) {
  // Moved into a float's fields, the magnitude is 2^112 too small, whether it is normal or subnormal.
  const uint32_t fields = (half & 0x7fffU) << 13;
  const bool finite = (half & 0x7c00U) != 0x7c00U;
  const auto scaled = std::bit_cast<uint32_t>(std::bit_cast<float>(fields) * 0x1p112F);
  return std::bit_cast<float>(scaled | (finite ? 0U : 0x7f800000U) | ((half & 0x8000U) << 16));
}

}  // namespace

size_t dtype_bytes(DType dtype) {
  constexpr std::array<size_t, 5> kBytes = {4, 2, 2, 4, 8};
  return kBytes.at(static_cast<size_t>(dtype));
}

std::string_view dtype_name(DType dtype) {
  constexpr std::array<std::string_view, 5> kNames = {"F32", "F16", "BF16", "I32", "I64"};
  return kNames.at(static_cast<size_t>(dtype));
}

Tensor::Tensor(std::string name, DType dtype, std::vector<int64_t> shape, Reader reader)
    : name_(std::move(name)),
      dtype_(dtype),
      shape_(std::move(shape)),
      reader_(std::make_shared<const Reader>(std::move(reader))) {}

Tensor Tensor::from_bytes(std::string name, DType dtype, std::vector<int64_t> shape,
                          std::span<const std::byte> bytes) {
  auto reader = [copy = std::vector(bytes.begin(), bytes.end())](size_t offset, std::span<std::byte> out) {
    std::memcpy(out.data(), copy.data() + offset, out.size());
  };
  Tensor tensor(std::move(name), dtype, std::move(shape), std::move(reader));
  require(tensor.bytes() == bytes.size(), "tensor {} needs {} bytes, not {}", tensor.name(), tensor.bytes(),
          bytes.size());
  return tensor;
}

int64_t Tensor::elements() const {
  if (!reader_) return 0;
  return std::accumulate(shape_.begin(), shape_.end(), int64_t{1}, std::multiplies());
}

size_t Tensor::bytes() const { return static_cast<size_t>(elements()) * dtype_bytes(dtype_); }

void Tensor::read(size_t offset, std::span<std::byte> out) const {
  const size_t size = bytes();
  require(offset <= size && out.size() <= size - offset, "read past the end of tensor {}", name_);
  if (!out.empty()) (*reader_)(offset, out);
}

void Tensor::read_floats(int64_t first, std::span<float> out) const {
  require(is_floating(dtype_), "tensor {} holds integers, not floating-point numbers", name_);
  const size_t offset = static_cast<size_t>(first) * dtype_bytes(dtype_);
  if (dtype_ == DType::F32) {
    read(offset, std::as_writable_bytes(out));
    return;
  }
  std::array<uint16_t, 8192> buffer;  // small enough to stay in the first-level cache
  for (size_t done = 0; done < out.size(); done += buffer.size()) {
    const auto halves = std::span(buffer).first(std::min(buffer.size(), out.size() - done));
    read(offset + done * sizeof(uint16_t), std::as_writable_bytes(halves));
    if (dtype_ == DType::BF16) {
      std::ranges::transform(halves, &out[done], [](uint16_t bits) { return Bf16{bits}.value(); });
    } else {
      std::ranges::transform(halves, &out[done], [](uint16_t bits) { return half_to_float(bits); });
    }
  }
}

}  // namespace bellows
