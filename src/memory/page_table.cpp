#include "memory/page_table.h"

#include <numeric>

namespace bellows {
namespace {

int entry_of(const Stream& stream, int page) { return stream.entry(page << stream.page_shift); }

}  // namespace

FreeList::FreeList(int size) : size_(size), free_(size) { std::iota(free_.rbegin(), free_.rend(), 0); }

int32_t FreeList::take() {
  require(!free_.empty(), "internal error: all {} places of a pool are taken", size_);
  const int32_t number = free_.back();
  free_.pop_back();
  return number;
}

PageTable::PageTable(CachePool& pool)
    : pool_(pool),
      entries_(pool.layout.table_entries),
      held_(pool.layout.streams.size()),
      table_(pool.tables.take()) {}

PageTable::~PageTable() {
  for (size_t stream = 0; stream < held_.size(); ++stream) free_before(stream, held_[stream].end);
  pool_.tables.give_back(table_);
}

int PageTable::frames_wanted(int position, int rows) const {
  int wanted = 0;
  for (size_t stream = 0; stream < held_.size(); ++stream) {
    wanted += std::max(0, pool_.layout.streams[stream].pages(position, rows).end - held_[stream].end);
  }
  return wanted;
}

void PageTable::grow(int position, int rows, std::vector<PageTableEdit>& edits) {
  const int wanted = frames_wanted(position, rows);
  if (wanted == 0) return;
  require(wanted <= pool_.frames.available(), "the caches are full: a step needs {} frames and {} are free",
          wanted, pool_.frames.available());
  for (size_t stream = 0; stream < held_.size(); ++stream) {
    const StreamRule& rule = pool_.layout.streams[stream];
    const int end = rule.pages(position, rows).end;
    for (int& page = held_[stream].end; page < end; ++page) {
      const int entry = entry_of(rule.stream, page);
      entries_[entry] = pool_.frames.take();
      edits.push_back({.entry = first_entry() + entry, .frame = entries_[entry]});
    }
  }
}

void PageTable::trim(int position) {
  for (size_t stream = 0; stream < held_.size(); ++stream) {
    const StreamRule& rule = pool_.layout.streams[stream];
    if (rule.retention == Retention::Recent) free_before(stream, rule.pages(position, 0).first);
  }
}

int PageTable::frames_held() const {
  int frames = 0;
  for (const PageRange& range : held_) frames += range.size();
  return frames;
}

void PageTable::free_before(size_t stream, int end_page) {
  for (int& page = held_[stream].first; page < end_page; ++page) {
    pool_.frames.give_back(entries_[entry_of(pool_.layout.streams[stream].stream, page)]);
  }
}

}  // namespace bellows
