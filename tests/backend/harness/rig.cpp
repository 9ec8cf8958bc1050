#include "backend/harness/rig.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/cuda_backend.h"

namespace bellows::test {
namespace {

constexpr size_t kGuardBytes = 4 * kBufferAlignment;
constexpr size_t kStagingBytes = 4 * kMiB;
constexpr std::byte kPoison{0xff};

std::unique_ptr<Backend> make_backend(std::string_view name, WorkerPool& pool) {
  if (name == "cuda") return make_cuda_backend();
  require(name == "cpu" || name == "exact", "there is no backend '{}': choose exact, cpu or cuda", name);
  return make_cpu_backend(name == "cpu" ? Precision::Fast : Precision::Exact, pool);
}

}  // namespace

Rig::Rig(std::string_view backend, int threads)
    : pool_(threads),
      backend_(make_backend(backend, pool_)),
      staging_(backend_->allocate_pinned(kStagingBytes)) {}

FloatRows Rig::float_rows(int rows, int width) {
  return {array<float>(static_cast<size_t>(rows) * FloatRows::stride_for(width)), width};
}

Operand Rig::operand(int rows, int width) {
  return {allocate(static_cast<size_t>(rows) * width * backend_->operand_element_bytes()), width};
}

FloatRows Rig::float_rows(const Values& values) {
  const FloatRows device = float_rows(values.rows, values.width);
  write(device, values);
  return device;
}

Operand Rig::operand(const Values& values) {
  const Operand device = operand(values.rows, values.width);
  write(device, values);
  return device;
}

void Rig::write(FloatRows device, const Values& values) {
  Values padded = Values::filled(values.rows, device.stride(), std::numeric_limits<float>::quiet_NaN());
  for (int row = 0; row < values.rows; ++row) std::ranges::copy(values.row(row), &padded.at(row, 0));
  write(device.data, padded.data);
}

void Rig::write(Operand device, const Values& values) {
  write_elements(device.data, values.data, backend_->operand_element_bytes());
}

void Rig::write_elements(void* device, std::span<const float> host, int element_bytes) {
  if (element_bytes == sizeof(float)) {
    write_bytes(device, std::as_bytes(host));
    return;
  }
  std::vector<Bf16> narrow(host.size());
  std::ranges::transform(host, narrow.begin(), Bf16::from);
  write(static_cast<Bf16*>(device), narrow);
}

void Rig::poison(void* device, size_t bytes) {
  std::fill_n(staging_.get(), std::min(bytes, kStagingBytes), kPoison);
  for (size_t done = 0; done < bytes; done += kStagingBytes) {
    backend_->upload(static_cast<std::byte*>(device) + done,
                     {staging_.get(), std::min(bytes - done, kStagingBytes)});
  }
  backend_->synchronize();
}

Values Rig::read(FloatRows device, int rows) {
  Values padded = Values::filled(rows, device.stride(), 0);
  read_elements(padded.data, device.data, sizeof(float));
  return padded.columns(0, device.width);
}

Values Rig::read(Operand device, int rows) {
  Values values = Values::filled(rows, device.width, 0);
  read_elements(values.data, device.data, backend_->operand_element_bytes());
  return values;
}

void Rig::read_elements(std::span<float> host, const void* device, int element_bytes) {
  if (element_bytes == sizeof(float)) {
    read_bytes(std::as_writable_bytes(host), device);
    return;
  }
  std::ranges::transform(download(static_cast<const Bf16*>(device), host.size()), host.begin(), &Bf16::value);
}

const Linear& Rig::load(const LinearSpec& spec) {
  const size_t bytes = backend_->weight_bytes(spec);
  return *linears_.emplace_back(backend_->load_linear(spec, {array<std::byte>(bytes), bytes}));
}

void Rig::set_scratch(size_t bytes, const StepLimits& limits) {
  scratch_ = {array<std::byte>(bytes), bytes};
  backend_->set_scratch(scratch_, limits);
}

StepView Rig::step(RowClass row_class, int rows, int padding) {
  const int span_rows = row_class == RowClass::Prompt ? rows : 1;
  std::vector<SequenceSpan>& spans = host_spans_.emplace_back();
  std::vector<int32_t> row_sequence(rows + padding, -1);
  for (int row = 0; row < rows; ++row) {
    if (row % span_rows == 0) spans.push_back({.first_row = row, .rows = span_rows});
    row_sequence[row] = row / span_rows;
  }
  return {.row_class = row_class,
          .rows = rows + padding,
          .sequences = static_cast<int>(spans.size()),
          .spans = upload(spans),
          .host_spans = row_class == RowClass::Prompt ? spans.data() : nullptr,
          .row_sequence = upload(row_sequence)};
}

void Rig::check_guards() {
  const std::vector<std::byte> untouched(kGuardBytes, kPoison);
  for (size_t index = 0; index < allocations_.size(); ++index) {
    const auto& [buffer, bytes] = allocations_[index];
    require(download(buffer.get(), kGuardBytes) == untouched, "array {}, of {} bytes, was underrun", index,
            bytes);
    require(download(buffer.get() + kGuardBytes + bytes, kGuardBytes) == untouched,
            "array {}, of {} bytes, was overrun", index, bytes);
  }
}

void* Rig::allocate(size_t bytes) {
  allocations_.push_back({backend_->allocate(bytes + 2 * kGuardBytes), bytes});
  std::byte* start = allocations_.back().buffer.get();
  poison(start, bytes + 2 * kGuardBytes);
  return start + kGuardBytes;
}

void Rig::write_bytes(void* device, std::span<const std::byte> host) {
  for (size_t done = 0; done < host.size(); done += kStagingBytes) {
    const size_t count = std::min(host.size() - done, kStagingBytes);
    std::memcpy(staging_.get(), &host[done], count);
    backend_->upload(static_cast<std::byte*>(device) + done, {staging_.get(), count});
    backend_->synchronize();
  }
}

void Rig::read_bytes(std::span<std::byte> host, const void* device) {
  for (size_t done = 0; done < host.size(); done += kStagingBytes) {
    const size_t count = std::min(host.size() - done, kStagingBytes);
    backend_->download({staging_.get(), count}, static_cast<const std::byte*>(device) + done);
    backend_->synchronize();
    std::memcpy(&host[done], staging_.get(), count);
  }
}

}  // namespace bellows::test
