#pragma once

#include <memory>
#include <optional>
#include <thread>

#include "arch/model.h"
#include "base/worker_pool.h"
#include "cli/setup/rank_devices.h"
#include "engine/disk/session_dir.h"
#include "engine/engine.h"
#include "engine/engine_options.h"
#include "engine/token_mask.h"
#include "forward/device_model.h"

namespace bellows {

/// A model, loaded on the device that the flags choose, with everything that runs it.
class Runtime {
 public:
  /// Plans the memory, logs the plan, and loads the weights behind a progress bar. Throws Error before it
  /// loads anything if the model cannot fit. `first_added_token` is as in DeviceModelOptions.
  Runtime(const EngineFlags& flags, Model model, TokenMask mask, Token first_added_token = 0);
  /// For a command that needs other steps than a server's.
  Runtime(const EngineFlags& flags, const PlanOptions& options, Model model, TokenMask mask,
          Token first_added_token = 0);

  /// The first call starts the engine's thread, which has the backend and the model to itself from then.
  TokenSource& engine();
  /// What the flags ask of an engine, without the session folder.
  [[nodiscard]] const EngineOptions& engine_options() const { return engine_options_; }

  [[nodiscard]] Backend& backend() { return devices_.backend(); }
  [[nodiscard]] DeviceModel& device_model() { return *device_model_; }
  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] const TokenMask& mask() const { return mask_; }
  /// What the driver says that this process holds of its fullest GPU.
  [[nodiscard]] size_t gpu_bytes() const { return devices_.held_bytes(); }

 private:
  Model model_;
  TokenMask mask_;
  EngineOptions engine_options_;
  WorkerPool workers_;
  RankDevices devices_;
  std::optional<disk::PointFolder> session_folder_;
  std::unique_ptr<DeviceModel> device_model_;
  std::jthread warming_;
  std::optional<disk::SessionDir> session_dir_;  // drains once the engine has stopped
  std::optional<Engine> engine_;
};

}  // namespace bellows
