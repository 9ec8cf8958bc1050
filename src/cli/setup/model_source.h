#pragma once

// What a MODEL argument means: a folder, a GGUF file, a hub id (org/name[:quant][@revision]) or synth:NAME.

#include <filesystem>
#include <string>

#include "arch/model.h"
#include "base/progress.h"
#include "checkpoint/checkpoint.h"
#include "cli/engine_flags.h"
#include "text/text_model.h"

namespace bellows {

/// For large files that do not outlive the process.
std::filesystem::path temporary_folder();

/// Opens a model in order to run it: downloads it if need be, or writes a synthetic one's embedding and
/// Engram tables to temporary files, and its experts unless they are to be pinned. A GPU that is missing or
/// not supported is refused before any of that.
Checkpoint open_checkpoint(const EngineFlags& flags, const Progress& progress);

/// The same, in order to describe or copy it: a synthetic model then costs no time and no disk space.
Checkpoint peek_checkpoint(const std::string& model, const Progress& progress);

/// The tokenizer and template of --tokenizer, or else the checkpoint's.
TextModel load_text_model(const Checkpoint& checkpoint, const EngineFlags& flags);

/// The model in `checkpoint` with all that `flags` add to it: a drafter, an MTP head and its vision tower.
/// Applies --quantize. Downloads what they name by hub id. Reads no matrix.
Model read_model_and_parts(const Checkpoint& checkpoint, const EngineFlags& flags, const Progress& progress);

}  // namespace bellows
