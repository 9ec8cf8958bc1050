#include "cli/model_source.h"

#include <unistd.h>

#include <cstdlib>

#include "arch/synthetic/synthetic.h"
#include "base/error.h"
#include "checkpoint/hub/hub.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/safetensors_writer.h"
#include "cli/hub_environment.h"

namespace bellows {
namespace {

namespace fs = std::filesystem;

fs::path find_folder(const std::string& model, const Progress& progress) {
  std::error_code ignored;
  if (fs::is_directory(model, ignored)) return model;
  require(!model.ends_with(".gguf"), "{} is a GGUF file, which is not supported yet; use a safetensors build",
          model);
  require(!fs::exists(model, ignored), "{} is a file; name the folder that holds the checkpoint", model);
  if (const auto id = hub::ModelId::parse(model))
    return hub::pull(*id, hub_options_from_environment(), progress);
  fail("there is no folder \"{}\"; name a folder, a hub id (org/name) or synth:volundr-32b-mixed", model);
}

}  // namespace

// /tmp is often held in memory, which is what a mapped file is meant to spare; /var/tmp is on a disk.
fs::path temporary_folder() {
  const char* chosen = std::getenv("TMPDIR");
  if (chosen != nullptr && *chosen != '\0') return chosen;
  return ::access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp";
}

Checkpoint open_checkpoint(const std::string& model, const Progress& progress) {
  Checkpoint checkpoint = peek_checkpoint(model, progress);
  if (!model.starts_with(synthetic::kPrefix)) return checkpoint;
  // Rows come from a mapped file, as a real model's do, so that a step pays the same for them.
  return spill_tensors(checkpoint, synthetic::is_table, temporary_folder(), progress);
}

Checkpoint peek_checkpoint(const std::string& model, const Progress& progress) {
  if (model.starts_with(synthetic::kPrefix))
    return synthetic::make_checkpoint(model.substr(synthetic::kPrefix.size()));
  return open_safetensors_folder(find_folder(model, progress));
}

}  // namespace bellows
