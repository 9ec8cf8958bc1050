#include "engine/disk/scan.h"

#include <map>

#include "base/log.h"

namespace bellows::disk {
namespace {

std::map<Digest, Folder::Entry> named_files(std::span<const Folder::Entry> entries, std::string_view suffix) {
  std::map<Digest, Folder::Entry> files;
  for (const Folder::Entry& entry : entries) {
    const std::string_view text = entry.name;
    if (!text.ends_with(suffix)) continue;
    if (const auto name = from_hex(text.substr(0, text.size() - suffix.size()))) files[*name] = entry;
  }
  return files;
}

bool is_own_segment(const PointFiles& files, const Digest& name) {
  try {
    files.check_segment(name);
    return true;
  } catch (const Unusable& unusable) {
    return unusable.reason == Unusable::Reason::Damaged;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

Catalog scan_folder(const PointFiles& files, bool sweep) {
  const Folder& folder = files.folder();
  const std::vector<Folder::Entry> entries = folder.list();
  const auto segments = named_files(entries, kSegmentSuffix);

  Catalog catalog;
  bool all_needs_known = true;
  for (const auto& [name, entry] : named_files(entries, kPointSuffix)) {
    try {
      StoredPoint point = files.read_point(name);
      for (const SegmentUse& use : point.segments) {
        require_intact(segments.contains(use.name), "one of its segments is gone");
      }
      for (const SegmentUse& use : point.segments) catalog.add_segment(use.name, segments.at(use.name).bytes);
      point.used = entry.time;
      catalog.add(std::move(point));
    } catch (const Error& error) {
      log_warning("Skipping {}: {}", (folder.path() / entry.name).string(), error.what());
      const auto* unusable = dynamic_cast<const Unusable*>(&error);
      if (unusable == nullptr || unusable->reason == Unusable::Reason::Newer) {
        all_needs_known = false;
      } else if (sweep && unusable->reason == Unusable::Reason::Damaged) {
        folder.remove(entry.name);
      }
    }
  }

  if (sweep) folder.remove(std::string(kTemporaryName));
  if (sweep && all_needs_known) {
    for (const auto& [name, entry] : segments) {
      if (!catalog.has_segment(name) && is_own_segment(files, name)) folder.remove(entry.name);
    }
  }
  return catalog;
}

}  // namespace bellows::disk
