// From logits to guesses: accepting the last ones, and choosing the next.
//
// Each kernel here is the last of its recording, or runs outside one. So the spans and chains that it writes
// are complete before any later kernel starts, and may be read before wait_for_predecessor().

#include <algorithm>

#include "backend/cuda/block_row.cuh"
#include "backend/cuda/drafting/parts.h"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/sampling/rank_key.cuh"

namespace bellows::cuda {
namespace {

using sampling::earlier;
using sampling::Key;
using sampling::make_key;

constexpr int kCandidates = DraftChain::kMostCandidates;
constexpr int kScanThreads = 1024;  // that read one row of logits
constexpr int kScanWarps = kScanThreads / kWarp;

__device__ int thread_index() { return static_cast<int>(threadIdx.x); }

__device__ __forceinline__ float4 load_table(const HostTable& table, Token token, int column) {
  const auto pairs = load<uint2>(table.row(token) + column);
  return {low_bf16(pairs.x), high_bf16(pairs.x), low_bf16(pairs.y), high_bf16(pairs.y)};
}

__device__ void place_rows(const DraftRows& rows, int sequence, const SequenceSpan& from, int accepted,
                           Token anchor, Token mask) {
  if (sequence >= rows.sequences || thread_index() >= rows.each) return;
  const int first = sequence * rows.each;
  rows.row_sequence[first + thread_index()] = accepted > 0 ? sequence : -1;
  rows.tokens[first + thread_index()] = thread_index() == 0 ? anchor : mask;
  if (thread_index() > 0) return;
  rows.spans[sequence] = {.first_row = first,
                          .rows = accepted > 0 ? rows.each : 0,
                          .position = from.position + accepted,
                          .table = from.table};
}

/// A block serves a sequence, and each of its warps makes the same decision.
__global__ void __launch_bounds__(BlockRow::kThreads) accept_kernel(StepView step, AcceptOp op) {
  const int sequence = static_cast<int>(blockIdx.x);
  const SequenceSpan span = step.spans[sequence];
  wait_for_predecessor();

  int accepted = 0;
  Token anchor = 0;
  if (span.rows > 0) {
    const DraftRequest request = op.requests[sequence];
    const int lane = thread_index() % kWarp;
    const Token drawn = lane < span.rows ? op.drawn[span.first_row + lane] : 0;
    const bool next_stands = lane + 1 < span.rows - request.drafts ||
                             (lane + 1 < span.rows && op.tokens[span.first_row + lane + 1] == drawn);
    accepted = __ffs(static_cast<int>(__ballot_sync(kAllLanes, !next_stands)));
    anchor = __shfl_sync(kAllLanes, drawn, accepted - 1);

    DraftChain& chain = op.chains[sequence];
    if (thread_index() < DraftChain::kSlots * kCandidates) {
      chain.candidates[thread_index() / kCandidates][thread_index() % kCandidates] = 0;
    }
    if (thread_index() == 0) {
      chain.context_ids = op.context_ids + request.first_id;
      chain.context_id_count = request.ids;
      chain.filled = 1;
      chain.tokens[0] = anchor;
    }
    if (sequence < op.link.sequences) {
      BlockRow(op.hidden.row<Bf16>(span.first_row + accepted - 1), op.hidden.width)
          .save(op.link_hidden.row<Bf16>(sequence), op.hidden.width);
    }
  }
  place_rows(op.block, sequence, span, accepted, anchor, op.mask_token);
  place_rows(op.link, sequence, span, accepted, anchor, op.mask_token);
}

/// The aligned runs of four ids that cover a shortlist.
struct Quads {
  int low;      // how many cover its low ids
  int skipped;  // between those and the added tokens
  int count;

  constexpr explicit Quads(const Shortlist& shortlist)
      : low(ceil_div(shortlist.low, 4)),
        skipped(shortlist.added / 4 > low ? shortlist.added / 4 - low : 0),
        count(ceil_div(shortlist.end, 4) - skipped) {}

  [[nodiscard]] constexpr Token first_id(int index) const {
    return 4 * (index < low ? index : index + skipped);
  }
};

/// Every `stride`th quad of a row from `first` on, and likewise its context's ids. Those come from an earlier
/// recording, so a share can be made before the logits are there.
class Share {
 public:
  static constexpr int kContextIds = Shortlist::kMostContextIds / kScanThreads;

  __device__ __forceinline__ Share(const DraftLogits& scores, int sequence, int first, int stride)
      : scores_(scores), first_(first), stride_(stride) {
#pragma unroll
    for (int i = 0; i < kContextIds; ++i) {
      const int index = first + i * stride;
      context_ids_[i] =
          index < scores.context_id_count(sequence) ? scores.chains[sequence].context_ids[index] : -1;
    }
  }

  template <typename Visitor>
  __device__ __forceinline__ void scan(int row, const Visitor& visit) const {
    scan_quads(row, [&](float4 logits, Token first) { visit_quad(logits, first, visit); }, visit);
  }

  /// Empty shares get keys that differ and follow all others. Keys are slow to make, so only one quad gets
  /// them.
  [[nodiscard]] __device__ __forceinline__ Key best(int row) const {
    Key best = sampling::kNoKey - first_;
    const auto compare = [&](Key key) { best = earlier(best, key); };
    float4 best_logits{};
    Token best_first = 0;
    float highest = NAN;  // until there is one
    const auto compare_quad = [&](float4 logits, Token first) {
      const Shortlist& list = scores_.shortlist;
      const bool whole = first + 4 <= list.low || (first >= list.added && first + 4 <= list.end);
      if (!whole) return visit_quad(logits, first, compare);
      const float top = fmaxf(fmaxf(fmaxf(logits.x, logits.y), fmaxf(logits.z, logits.w)), -INFINITY);
      if (top <= highest) return;
      highest = top;
      best_logits = logits;
      best_first = first;
    };
    scan_quads(row, compare_quad, compare);
    if (!isnan(highest)) visit_quad(best_logits, best_first, compare);
    return best;
  }

 private:
  /// Loads go out in batches, because the step waits for their latency.
  template <typename QuadVisitor, typename Visitor>
  __device__ __forceinline__ void scan_quads(int row, const QuadVisitor& on_quad,
                                             const Visitor& on_context_id) const {
    constexpr int kBatch = 3;
    const float* logits = scores_.logits.row(row);
    const Quads quads(scores_.shortlist);
    float of_context[kContextIds];
#pragma unroll
    for (int i = 0; i < kContextIds; ++i) of_context[i] = context_ids_[i] >= 0 ? logits[context_ids_[i]] : 0;
#pragma unroll 1
    for (int index = first_; index < quads.count; index += kBatch * stride_) {
      float4 batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        batch[i] = load<float4>(logits + quads.first_id(min(index + i * stride_, quads.count - 1)));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) on_quad(batch[i], quads.first_id(index + i * stride_));
    }
#pragma unroll
    for (int i = 0; i < kContextIds; ++i) {
      if (context_ids_[i] >= 0) on_context_id(make_key(of_context[i], context_ids_[i]));
    }
  }

  template <typename Visitor>
  __device__ __forceinline__ void visit_quad(float4 logits, Token token, const Visitor& visit) const {
    for (const float logit : {logits.x, logits.y, logits.z, logits.w}) {
      if (scores_.shortlist.has(token)) visit(make_key(logit, token));
      ++token;
    }
  }

  const DraftLogits& scores_;
  int first_;
  int stride_;
  Token context_ids_[kContextIds];  // -1 where there is none
};

/// Distinct keys that a block gathers in shared memory, to find the first few.
class Contest {
 public:
  struct Shared {
    int entries;
    Key winners[kCandidates];
  };

  __device__ Contest(Shared& shared, int winners) : shared_(shared), winners_(winners) {
    if (thread_index() == 0) shared_.entries = 0;
    __syncthreads();
  }

  __device__ void enter(Key key) { dynamic_shared<Key>()[atomicAdd(&shared_.entries, 1)] = key; }

  /// The whole block calls this, once there are enough entries. Returns the last winner, and starts afresh.
  __device__ Key decide() {
    __syncthreads();
    const Key* keys = dynamic_shared<Key>();
    const int entries = shared_.entries;
    for (int index = thread_index(); index < entries; index += kScanThreads) {
      int place = 0;
      for (int other = 0; other < entries; ++other) place += keys[other] < keys[index] ? 1 : 0;
      if (place < winners_) shared_.winners[place] = keys[index];
    }
    __syncthreads();
    if (thread_index() == 0) shared_.entries = 0;
    __syncthreads();
    return shared_.winners[winners_ - 1];
  }

 private:
  Shared& shared_;
  int winners_;
};

/// The best n ids lie in the n best shares, and those in the n best warps. So three small contests find them.
__device__ __forceinline__ void find_candidates(const RankOp& op, const Share& share, int sequence, int row,
                                                Contest::Shared& shared) {
  __shared__ int best_shares[kCandidates];
  const int lane = thread_index() % kWarp;
  const int warp = thread_index() / kWarp;
  Contest contest(shared, op.candidates);

  const Key own = share.best(row);
  if (own == sampling::warp_earliest(own)) contest.enter(own);
  if (own <= contest.decide()) contest.enter(own);
  const Key bound = contest.decide();
  for (int place = 0; place < op.candidates; ++place) {
    if (shared.winners[place] == own) best_shares[place] = thread_index();
  }
  __syncthreads();
  if (warp < op.candidates) {
    const Share part(op.scores, sequence, best_shares[warp] + lane * kScanThreads, kWarp * kScanThreads);
    part.scan(row, [&](Key key) {
      if (key <= bound) contest.enter(key);
    });
  }
  contest.decide();
}

/// The grid is (slots after the first, sequences).
__global__ void __launch_bounds__(kScanThreads) rank_kernel(StepView step, RankOp op) {
  __shared__ Contest::Shared contest;
  const int slot = static_cast<int>(blockIdx.x) + 1;
  const int sequence = static_cast<int>(blockIdx.y);
  const SequenceSpan span = step.spans[sequence];
  const int row = span.first_row + slot;
  if (span.rows == 0) return wait_for_predecessor();
  const Share share(op.scores, sequence, thread_index(), kScanThreads);
  wait_for_predecessor();
  find_candidates(op, share, sequence, row, contest);

  constexpr int kThreadsEach = kScanThreads / kCandidates;
  const int candidate = thread_index() / kThreadsEach;
  if (candidate >= op.candidates) return;
  const Token token = sampling::token_of(contest.winners[candidate]);
  float* key = op.keys + key_offset(row, candidate, op.successors.width);
  for (int column = thread_index() % kThreadsEach * 4; column < op.successors.width;
       column += 4 * kThreadsEach) {
    store(key + column,
          load_table(op.successors, token, column) * load<float4>(op.projected.row(row) + column));
  }
  if (thread_index() % kThreadsEach != 0) return;
  const float logit = op.logit_scale * sampling::logit_of(contest.winners[candidate]);
  DraftChain& chain = op.scores.chains[sequence];
  chain.candidates[slot][candidate] = token;
  chain.candidate_logits[slot][candidate] =
      op.logit_cap > 0 ? op.logit_cap * tanhf(logit / op.logit_cap) : logit;
}

/// A block serves a sequence, and a warp one candidate of each slot.
__global__ void __launch_bounds__(kCandidates* kWarp) select_kernel(StepView step, SelectOp op) {
  __shared__ Key scores[kCandidates];
  auto* before = dynamic_shared<float>();
  const SequenceSpan span = step.spans[blockIdx.x];
  const int width = op.predecessors.width;
  const int candidate = thread_index() / kWarp;
  wait_for_predecessor();
  if (span.rows == 0) return;

  DraftChain& chain = op.chains[blockIdx.x];
  const int first = chain.filled;
  Token token = chain.tokens[first - 1];
  for (int slot = first; slot < DraftChain::kSlots; ++slot) {
    for (int column = 4 * thread_index(); column < width; column += 4 * kCandidates * kWarp) {
      store(before + column, load_table(op.predecessors, token, column));
    }
    __syncthreads();
    if (candidate < op.candidates) {
      const float* key = op.keys + key_offset(span.first_row + slot, candidate, width);
      float sum = 0;
      for (int column = thread_index() % kWarp * 4; column < width; column += 4 * kWarp) {
        sum += dot(load<float4>(before + column), load<float4>(key + column));
      }
      const Key score = make_key(chain.candidate_logits[slot][candidate] + warp_sum(sum), candidate);
      if (thread_index() % kWarp == 0) scores[candidate] = score;
    }
    __syncthreads();
    const int best =
        sampling::token_of(sampling::warp_earliest(scores[thread_index() % kWarp % op.candidates]));
    token = chain.candidates[slot][best];
    if (thread_index() == 0) {
      chain.tokens[slot] = token;
      chain.logits[slot] = chain.candidate_logits[slot][best];
      chain.filled = slot + 1;
    }
  }
}

/// A block serves a sequence, whose one row has the same index.
__global__ void __launch_bounds__(kScanThreads) extend_kernel(StepView step, ExtendOp op) {
  __shared__ Key warp_bests[kScanWarps];
  const int row = static_cast<int>(blockIdx.x);
  if (step.row_sequence[row] < 0) return wait_for_predecessor();
  DraftChain& chain = op.scores.chains[row];
  const int slot = chain.filled;
  const Token candidate = chain.candidates[slot][thread_index() % kCandidates];
  const int position = op.link.spans[row].position;
  const Share share(op.scores, row, thread_index(), kScanThreads);
  wait_for_predecessor();

  const float candidate_logit = op.scores.logits.row(row)[candidate];
  const Key warp_best =
      sampling::warp_earliest(earlier(share.best(row), make_key(candidate_logit, candidate)));
  if (thread_index() % kWarp == 0) warp_bests[thread_index() / kWarp] = warp_best;
  __syncthreads();
  const Key best = sampling::warp_earliest(warp_bests[thread_index() % kWarp]);
  if (thread_index() != 0) return;
  chain.tokens[slot] = op.link.tokens[row] = sampling::token_of(best);
  chain.logits[slot] = sampling::logit_of(best);
  chain.filled = slot + 1;
  op.link.spans[row].position = position + 1;
}

}  // namespace

void accept(const Context& context, const StepView& step, const AcceptOp& op) {
  launch(context, accept_kernel, {dim3(step.sequences), BlockRow::kThreads}, step, op);
}

void rank(const Context& context, const StepView& step, const RankOp& op) {
  const int share = 4 * ceil_div(Quads(op.scores.shortlist).count, kScanThreads) + Share::kContextIds;
  const size_t most_entries = static_cast<size_t>(kCandidates) * std::max(share, kWarp);
  launch(context, rank_kernel, {dim3(kMaxDrafts, step.sequences), kScanThreads, sizeof(Key) * most_entries},
         step, op);
}

void select(const Context& context, const StepView& step, const SelectOp& op) {
  launch(context, select_kernel,
         {dim3(step.sequences), kCandidates * kWarp, sizeof(float) * op.predecessors.width}, step, op);
}

void extend(const Context& context, const StepView& step, const ExtendOp& op) {
  launch(context, extend_kernel, {dim3(step.sequences), kScanThreads}, step, op);
}

}  // namespace bellows::cuda
