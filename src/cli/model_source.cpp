#include "cli/model_source.h"

#include "checkpoint/safetensors.h"

namespace bellows {

Checkpoint open_checkpoint(const std::string& model, const Progress& progress) {
  return peek_checkpoint(model, progress);
}

Checkpoint peek_checkpoint(const std::string& model, const Progress& /*progress*/) {
  return open_safetensors_folder(model);
}

}  // namespace bellows
