// Attention over blocks that live in host frames.

#include <set>

#include "backend/attention_layer.h"
#include "backend/harness/op_test.h"

namespace bellows::test {
namespace {

constexpr AttentionShape kShape = sparse(full(4, 2, 64, 16, true), 32, 24, 32);

/// Two sequences at one depth, the first `host_blocks` of whose blocks are on the host.
class TieredLayer : public AttentionLayer {
 public:
  TieredLayer(Rig& device, const AttentionShape& shape, int depth, int host_blocks,
              CacheFormat format = CacheFormat::Native)
      : AttentionLayer(device, {.shape = shape, .context = depth + 64, .sequences = 2, .format = format}) {
    for (const int sequence : {0, 1}) fill_history(sequence, depth);
    if (host_blocks > 0) pages.move_to_host(op.cache.blocks, host_blocks);
  }

  void use_cache(int slots) { op.far_cache = make_far_cache(rig, op.cache, slots); }

  [[nodiscard]] FarCache::Counters counters() const { return rig.download(op.far_cache.counters, 1)[0]; }

  /// Replays one recording over several steps, and then runs prompt rows.
  Values converse(int depth) {
    const StepView step = pages.step(RowClass::Reply, {}, {.rows = 12, .spans = 3});
    const auto recording = rig.backend().record([&] { queue_ops(step); });
    Values out;
    for (int turn = 0; turn < 3; ++turn) {
      const Batch batch{{1, depth + turn, 3}, {0, depth + 5 * turn, 8}};
      pages.rewrite(step, batch);
      write_inputs(batch);
      recording->replay();
      out.append(read_result(batch).out);
    }
    out.append(run(RowClass::Prompt, {{0, depth + 15, 5}}).out);
    return out;
  }
};

class HostBlocks : public OpTest {
 protected:
  void expect_resident_bits(const AttentionShape& shape, int depth, CacheFormat format,
                            const std::vector<int>& sizes) {
    const Values resident = TieredLayer(fast(), shape, depth, 0, format).converse(depth);
    TieredLayer layer(fast(), shape, depth, depth / shape.block * 3 / 4, format);
    EXPECT_TRUE(same_bits(layer.converse(depth), resident)) << "with no cache";
    for (const int slots : sizes) {
      layer.use_cache(slots);
      EXPECT_TRUE(same_bits(layer.converse(depth), resident)) << "with " << slots << " slots";
      EXPECT_GT(layer.counters().misses, 0);
    }
  }
};
INSTANTIATE_TEST_SUITE_P(, HostBlocks, fast_backends(), backend_name);

TEST_P(HostBlocks, GiveTheBitsOfResidentOnes) {
  expect_resident_bits(kShape, 800, CacheFormat::Native, {0, 8, 104, 1024});
}

TEST_P(HostBlocks, GiveTheBitsOfResidentOnesInInt8) {
  expect_resident_bits(kShape, 800, CacheFormat::Int8, {0, 56});
}

TEST_P(HostBlocks, RealLayersGiveTheBitsOfResidentOnes) {
  expect_resident_bits(kRealSparseAttention, 12000, CacheFormat::Native, {1024});
}

TEST_P(HostBlocks, AreFetchedOnceWhileThereIsRoom) {
  constexpr int kHostBlocks = 128;
  TieredLayer layer(fast(), kShape, 800, kHostBlocks);
  layer.use_cache(1024);
  const Batch batch{{0, 800, 8}};
  std::multiset<float> wanted;
  for (const float block : layer.run(RowClass::Reply, batch).selected.data) {
    if (block < kHostBlocks) wanted.insert(block);
  }
  const size_t distinct = std::set(wanted.begin(), wanted.end()).size();
  ASSERT_LT(distinct, wanted.size());
  EXPECT_EQ(layer.counters().reads, wanted.size());
  EXPECT_EQ(layer.counters().misses, distinct);

  layer.run(RowClass::Reply, batch);
  EXPECT_EQ(layer.counters().reads, 2 * wanted.size());
  EXPECT_EQ(layer.counters().misses, distinct);

  fast().write(layer.op.far_cache.tags, std::vector<uint32_t>(1024));
  layer.run(RowClass::Reply, batch);
  EXPECT_EQ(layer.counters().misses, 2 * distinct) << "after the cache was emptied";

  layer.use_cache(0);
  layer.run(RowClass::Reply, batch);
  EXPECT_EQ(layer.counters().misses, wanted.size()) << "with no slots";
}

TEST_P(HostBlocks, TheLeastRecentlyUsedLeaveFirst) {
  TieredLayer layer(fast(), kSparse, 800, 64);
  layer.use_cache(FarCache::kWays);  // room for two selections of four
  const Batch batch{{0, 800, 1}};
  layer.write_inputs(batch);
  const StepView step = layer.pages.step(RowClass::Reply, batch);
  fast().backend().store_keys(step, layer.op);
  const auto misses_for = [&](int32_t first) {
    const uint64_t before = layer.counters().misses;
    fast().write(layer.op.selected, std::vector{first, first + 1, first + 2, first + 3});
    fast().backend().attend(step, layer.op);
    return layer.counters().misses - before;
  };
  EXPECT_EQ(misses_for(0), 4);
  EXPECT_EQ(misses_for(10), 4);
  EXPECT_EQ(misses_for(0), 0);
  EXPECT_EQ(misses_for(20), 4);
  EXPECT_EQ(misses_for(0), 0);
  EXPECT_EQ(misses_for(10), 4);
}

}  // namespace
}  // namespace bellows::test
