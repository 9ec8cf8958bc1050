#pragma once

#include <functional>
#include <list>
#include <span>
#include <utility>
#include <vector>

#include "backend/ranks/rank_group.h"
#include "memory/cache_layout.h"
#include "memory/host_frames.h"

namespace bellows {

class CachePool;
class PageTable;

/// Some rows of one stream, in a device frame, a host frame or both. Only a finished page is ever shared or
/// in both places, so its copies cannot come to differ.
struct Page {
  static constexpr int32_t kNowhere = -1;

  [[nodiscard]] bool on_device() const { return device != kNowhere; }
  [[nodiscard]] bool on_host() const { return host != kNowhere; }
  [[nodiscard]] bool idle() const { return on_device() && tables == 0; }

  int32_t device = kNowhere;
  int32_t host = kNowhere;
  int tables = 0;  // the live sequences that hold it for their steps
  int points = 0;  // the saved points that hold it, and the sequences whose budgeted history it is in
  bool far_cached = false;  // a FarCache may have rows of its host frame
};
using PageRef = std::list<Page>::iterator;

/// Copies of whole frames, with neighbours joined, since each is a call to the driver.
class FrameCopies {
 public:
  explicit FrameCopies(const CachePool& pool);

  void to_host(int32_t host, int32_t device);
  void to_device(int32_t device, int32_t host);
  [[nodiscard]] std::span<const Copy> list(int rank = 0) const { return copies_[rank]; }

 private:
  void add(int rank, std::byte* to, const std::byte* from, int32_t host);

  const CachePool* pool_;
  std::vector<std::vector<Copy>> copies_;  // by rank
};

/// The pages of every sequence and saved point, and where they live. One thread at a time may use it or
/// anything that holds its pages, all of which it must outlive.
class CachePool {
 public:
  /// `device_frames` has as many for each rank.
  CachePool(CacheLayout layout, RankGroup& ranks, std::vector<std::span<std::byte>> device_frames,
            int host_frames);

  /// Sets what the next two call when the host is full. It lets go of one saved point, or returns false if it
  /// has none left, and does nothing else with the pool.
  void on_shortage(std::function<bool()> drop_point) { drop_point_ = std::move(drop_point); }

  /// Tries to leave `frames` device frames free. Pages that no sequence holds go to the host first, least
  /// recently used first, then the oldest block means of the longest sequences. Steps call this themselves.
  bool make_room(int frames);

  /// Tries to leave `frames` host frames available, by dropping saved points.
  bool make_host_room(int frames);

  /// Whether, between steps, every frame in use belongs to a page and every page has a holder.
  [[nodiscard]] bool audit() const;

  [[nodiscard]] const CacheLayout& layout() const { return layout_; }
  [[nodiscard]] const FreeList& frames() const { return frames_; }
  [[nodiscard]] const HostFrames& host() const { return host_; }
  [[nodiscard]] int idle_frames() const { return static_cast<int>(idle_.size()); }
  [[nodiscard]] std::byte* address(int32_t frame, int rank = 0) const {
    return device_[rank].data() + frame * layout_.frame_bytes;
  }

  /// Waits for the device. Throws DeviceLost if it has failed.
  void synchronize();

  void spoil_far_caches() { far_caches_stale_ = true; }
  /// Whether, since the last call, they were spoilt or a host frame was freed that they may have rows of.
  bool far_caches_went_stale() { return std::exchange(far_caches_stale_, false); }

 private:
  friend class PageTable;
  friend class PointRows;
  friend class SavedPoint;
  friend class Staging;

  /// With a table as its holder, in a frame that make_room() has freed.
  PageRef new_device_page();
  /// With a point as its holder, in a frame that was reserved.
  PageRef new_host_page();
  /// Changes how many tables and points hold a page, and frees what is no longer needed.
  void add_holders(PageRef page, int tables, int points);

  void queue(const FrameCopies& copies);
  /// Each of these queues its copies, and passes over the pages that are there already.
  void copy_to_host(std::span<const PageRef> pages);
  void copy_to_device(std::span<const PageRef> pages);
  /// Frees their device frames, as far as the host has room. Returns how many it freed.
  int move_to_host(std::span<const PageRef> pages);

  int evict_idle(int frames);
  void free_host_frame(Page& page);

  CacheLayout layout_;
  RankGroup& ranks_;
  std::vector<std::span<std::byte>> device_;  // by rank
  FreeList frames_;
  FreeList table_numbers_;
  HostFrames host_;
  std::list<Page> idle_;    // on the device with no table holding them, least recently used first
  std::list<Page> others_;  // pages move between the two lists without changing their address
  std::vector<PageTable*> tables_;
  std::function<bool()> drop_point_;
  uint64_t moves_ = 0;  // rises whenever a page that a table holds leaves the device
  bool far_caches_stale_ = false;
};

}  // namespace bellows
