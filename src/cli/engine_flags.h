#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "backend/cpu/cpu_backend.h"
#include "memory/weight_specs.h"

namespace bellows {

enum class DeviceKind : uint8_t { Cpu, Cuda };

/// The flags that are the same for every command that runs a model. What is unset or 0 is chosen at start.
struct EngineFlags {
  std::string model;  // a folder, a hub id or synth:NAME
  std::optional<DeviceKind> device;
  int gpu = 0;
  Precision precision = Precision::Fast;
  std::optional<HeadFormat> head;
  int context = 0;
  int max_batch = 4;
  int prefill_chunk = 0;
  int threads = 0;
};

}  // namespace bellows
