#include "cli/setup/model_source.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "arch/read_companions.h"
#include "arch/read_model.h"
#include "arch/synthetic/companions.h"
#include "arch/synthetic/synthetic.h"
#include "arch/vision.h"
#include "backend/cuda/cuda_backend.h"
#include "base/error.h"
#include "base/log.h"
#include "checkpoint/gguf/gguf.h"
#include "checkpoint/hub/hub.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/safetensors_writer.h"
#include "cli/setup/budget.h"
#include "cli/setup/hub_environment.h"
#include "memory/expert_placement.h"

namespace bellows {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSynthetic = "synth";
constexpr std::string_view kBuiltIn = "builtin";

/// A folder or a file. `others` is what else the user could have named.
fs::path find_path(const std::string& model, std::string_view others, const Progress& progress) {
  std::error_code ignored;
  if (fs::exists(model, ignored)) return model;
  const auto id = hub::ModelId::parse(model);
  require(!model.ends_with(".gguf") || (id && !id->quant.empty()),
          "there is no file \"{}\"; check the path, or name a file on the hub as org/name:QUANT", model);
  if (id) return hub::pull(*id, hub_options_from_environment(), progress);
  fail("there is no folder \"{}\"; name a folder, a GGUF file, a hub id (org/name) or {}", model, others);
}

Checkpoint open_path(const fs::path& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) {
    const std::optional<fs::path> file = gguf::find_in_folder(path);
    return file ? gguf::open(*file) : open_safetensors_folder(path);
  }
  require(gguf::is_gguf_file(path), "{} is not a GGUF file; name the folder that holds the checkpoint",
          path.string());
  return gguf::open(path);
}

Checkpoint open_source(const std::string& source, std::string_view others, const Progress& progress) {
  if (source.starts_with(synthetic::kPrefix))
    return synthetic::make_checkpoint(source.substr(synthetic::kPrefix.size()));
  return open_path(find_path(source, others, progress));
}

Checkpoint open_drafter(const std::string& source, const Model& target, const Progress& progress) {
  if (source == kSynthetic) return synthetic::make_drafter(target);
  return open_source(source, "synth for --drafter", progress);
}

Checkpoint open_mtp_head(const std::string& source, const Model& target, const Progress& progress) {
  if (source == kSynthetic) return synthetic::make_mtp_head(target);
  return open_source(source, "synth or builtin for --mtp", progress);
}

/// A faulty tower does not keep a checkpoint from serving text.
std::shared_ptr<const VisionTower> read_usable_tower(const Checkpoint& checkpoint, const Model& model) {
  try {
    return read_vision_tower(checkpoint, model);
  } catch (const Error& error) {
    log_warning("Images are off: {}", error.what());
    return nullptr;
  }
}

}  // namespace

// /tmp is often held in memory, which is what a mapped file is meant to spare; /var/tmp is on a disk.
fs::path temporary_folder() {
  const char* chosen = std::getenv("TMPDIR");
  if (chosen != nullptr && *chosen != '\0') return chosen;
  return ::access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp";
}

Checkpoint open_checkpoint(const EngineFlags& flags, const Progress& progress) {
  if (chosen_device(flags) == DeviceKind::Cuda)
    std::ranges::for_each(chosen_gpus(flags), require_cuda_device);
  Checkpoint checkpoint = peek_checkpoint(flags.model, progress);
  if (!flags.model.starts_with(synthetic::kPrefix)) return checkpoint;
  // Rows come from a mapped file, as a real model's do, so that a step pays the same for them.
  const bool maps_experts = flags.expert_source != ExpertSource::Pinned;
  const auto is_mapped = [maps_experts](std::string_view tensor) {
    return synthetic::is_table(tensor) || (maps_experts && synthetic::is_expert_stack(tensor));
  };
  return spill_tensors(checkpoint, is_mapped, temporary_folder(), progress);
}

Checkpoint peek_checkpoint(const std::string& model, const Progress& progress) {
  return open_source(model, "synth:volundr-32b-mixed", progress);
}

TextModel load_text_model(const Checkpoint& checkpoint, const EngineFlags& flags) {
  return flags.tokenizer_dir.empty() ? TextModel::load(checkpoint.documents())
                                     : TextModel::load(std::filesystem::path(flags.tokenizer_dir));
}

Model read_model_and_parts(const Checkpoint& checkpoint, const EngineFlags& flags, const Progress& progress) {
  Model model = read_model(checkpoint, flags.quantize_bits);
  if (!flags.drafter.empty()) {
    model.drafter =
        std::make_shared<Drafter>(read_drafter(open_drafter(flags.drafter, model, progress), model));
  }
  if (!flags.mtp.empty()) {
    const Checkpoint holder = flags.mtp == kBuiltIn ? checkpoint : open_mtp_head(flags.mtp, model, progress);
    model.mtp = std::make_shared<MtpHead>(read_mtp_head(holder, model));
  }
  if (flags.images) model.vision = read_usable_tower(checkpoint, model);
  return model;
}

}  // namespace bellows
