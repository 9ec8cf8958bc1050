#include "cli/doctor/op_watcher.h"

#include <algorithm>
#include <utility>

namespace bellows::doctor {
namespace {

using Kind = Output::Kind;

Output array(FloatRows values, int rows = 0) {
  return {Kind::Floats, values.data, rows, values.width, values.stride()};
}
Output array(Operand values, int rows = 0) {
  return {Kind::Operand, values.data, rows, values.width, values.width};
}
Output array(const Angles& angles) {
  return array(angles.frequencies != nullptr ? angles.rotation : FloatRows{});
}
Output ids(Token* tokens, int rows = 0) { return {Kind::Ids, tokens, rows, 1, 1}; }

/// `first` lies in the first chain.
Output in_chains(Kind kind, void* first, int sequences, int width) {
  return {kind, first, sequences, width, sizeof(DraftChain) / sizeof(Token)};
}

}  // namespace

void OpWatcher::report(std::string kernel, double limit, std::vector<Output> outputs) {
  std::erase_if(outputs, [](const Output& output) {
    return output.data == nullptr || output.rows == 0 || output.width == 0;
  });
  if (!outputs.empty()) listener_({std::move(kernel), limit, std::move(outputs)});
}

void OpWatcher::report(std::string_view kernel, const StepView& step, double limit,
                       std::vector<Output> outputs) {
  const std::vector<int32_t> owners = reader_.read(step.row_sequence, step.rows);
  for (Output& output : outputs)
    output.rows = static_cast<int>(std::ranges::find(owners, -1) - owners.begin());
  report(kernel_name(kernel, step.row_class), limit, std::move(outputs));
}

void OpWatcher::project(const StepView& step, const Linear& linear, Operand input, FloatRows out) {
  inner_.project(step, linear, input, out);
  const std::optional<DraftLogits> listed = std::exchange(listed_, std::nullopt);
  Output written = array(out);
  if (listed) written.width = listed->shortlist.low;
  report("project", step, kSum, {written});
  if (listed) report_listed(step, *listed);
}

void OpWatcher::project_gated(const StepView& step, const Linear& linear, Operand input, Operand out) {
  inner_.project_gated(step, linear, input, out);
  report("project_gated", step, kChain, {array(out)});
}

void OpWatcher::hand_over(const StepView& step, const HandOverOp& op) {
  inner_.hand_over(step, op);
  report("hand_over", step, kChain,
         {array(op.norm.addend), array(op.hidden), array(op.keeps_norm ? op.norm.out : Operand{})});
}

void OpWatcher::norm(const StepView& step, const NormOp& op) {
  inner_.norm(step, op);
  report("norm", step, kRounded, {array(op.out)});
}

void OpWatcher::cross_boundary(const StepView& step, const BoundaryOp& op) {
  inner_.cross_boundary(step, op);
  const FloatRows coefficients = op.next.dynamic != nullptr ? op.coefficients : FloatRows{};
  report("cross_boundary", step, kRounded,
         {array(op.streams), array(coefficients), array(op.input), array(op.out)});
}

void OpWatcher::delta_rule(const StepView& step, const DeltaRuleOp& op) {
  inner_.delta_rule(step, op);
  report("delta_rule", step, kChain, {array(op.out)});
}

void OpWatcher::store_keys(const StepView& step, const AttentionOp& op) {
  inner_.store_keys(step, op);
  report("store_keys", step, kRounded, {array(op.queries), array(op.index_queries)});
}

void OpWatcher::select_blocks(const StepView& step, const AttentionOp& op) {
  inner_.select_blocks(step, op);
  std::vector<int> open;  // to each row
  for (const SequenceSpan& span : reader_.read(step.spans, step.sequences)) {
    for (int row = 0; row < span.rows; ++row) open.push_back(op.shape.far_blocks(span.position + row));
  }
  const int top = op.shape.top_blocks;
  report("select_blocks", step, kChoice,
         {{Kind::IdSets, op.selected, 0, top, top, [&](int row, int column) { return column < open[row]; }}});
}

void OpWatcher::attend(const StepView& step, const AttentionOp& op) {
  inner_.attend(step, op);
  const char* window_or_all = op.shape.window > 0 ? "attend (window)" : "attend (dense)";
  report(op.shape.sparse() ? "attend (far field)" : window_or_all, step, kChain, {array(op.out)});
}

void OpWatcher::sample(const StepView& step, const SampleOp& op) {
  inner_.sample(step, op);
  report("sample", step, kExact, {ids(op.tokens)});
}

void OpWatcher::tap(const StepView& step, const TapOp& op) {
  inner_.drafting().tap(step, op);
  std::byte* first = op.out.row<std::byte>(0) + ptrdiff_t{op.column} * operand_element_bytes();
  report("drafting.tap", step, kRounded,
         {{Kind::Operand, first, 0, op.width, op.out.width}, array(op.angles)});
}

void OpWatcher::accept(const StepView& step, const AcceptOp& op) {
  inner_.drafting().accept(step, op);
  const auto sequences = [&](const DraftRows& rows) {
    return rows.spans != nullptr ? std::min(step.sequences, rows.sequences) : 0;
  };
  report("drafting.accept", kExact,
         {ids(op.block.tokens, sequences(op.block) * op.block.each), ids(op.link.tokens, sequences(op.link)),
          array(op.link_hidden, sequences(op.link))});
}

void OpWatcher::embed(const StepView& step, const EmbedOp& op) {
  inner_.drafting().embed(step, op);
  report("drafting.embed", step, kRounded, {array(op.residual), array(op.out), array(op.angles)});
}

void OpWatcher::convolve(const StepView& step, const ConvolveOp& op) {
  inner_.drafting().convolve(step, op);
  report("drafting.convolve", step, kRounded, {array(op.out)});
}

void OpWatcher::add_convolved(const StepView& step, const AddConvolvedOp& op) {
  inner_.drafting().add_convolved(step, op);
  report("drafting.add_convolved", step, kRounded, {array(op.residual), array(op.out)});
}

void OpWatcher::join(const StepView& step, const JoinOp& op) {
  inner_.drafting().join(step, op);
  report("drafting.join", step, kRounded, {array(op.out), array(op.angles)});
}

/// A backend may leave this work to the narrowed product, so it is reported after that.
void OpWatcher::score_listed(const StepView& step, const ScoreListedOp& op) {
  inner_.drafting().score_listed(step, op);
  listed_ = op.scores;
}

void OpWatcher::report_listed(const StepView& step, const DraftLogits& scores) {
  const std::vector<SequenceSpan> spans = reader_.read(step.spans, step.sequences);
  const std::vector<DraftChain> chains = reader_.read(scores.chains, step.sequences);
  std::vector<std::vector<Token>> listed(step.sequences);
  for (int sequence = 0; sequence < step.sequences; ++sequence) {
    if (spans[sequence].rows == 0) continue;  // Nothing ever wrote the chain of padding.
    listed[sequence] = reader_.read(chains[sequence].context_ids, chains[sequence].context_id_count);
    std::ranges::sort(listed[sequence]);
  }
  const int each = step.rows / step.sequences;
  Output logits = array(scores.logits);
  logits.defined = [&](int row, Token token) {
    const bool anchor_of_block = each > 1 && row % each == 0;
    return !anchor_of_block && std::ranges::binary_search(listed[row / each], token);
  };
  report("drafting.score_listed", step, kSum, {logits});
}

void OpWatcher::rank(const StepView& step, const RankOp& op) {
  inner_.drafting().rank(step, op);
  const auto keys_of = [&](int rows) { return static_cast<int>(key_offset(rows, 0, op.successors.width)); };
  const int guessed = kMaxDrafts * DraftChain::kMostCandidates;
  report("drafting.rank", kRounded,
         {in_chains(Kind::Ids, op.scores.chains->candidates[1], step.sequences, guessed),
          in_chains(Kind::Floats, op.scores.chains->candidate_logits[1], step.sequences, guessed),
          {Kind::Floats, op.keys + keys_of(1), step.sequences, keys_of(kMaxDrafts),
           keys_of(DraftChain::kSlots)}});
}

void OpWatcher::select(const StepView& step, const SelectOp& op) {
  inner_.drafting().select(step, op);
  report("drafting.select", kExact,
         {in_chains(Kind::Ids, op.chains->tokens, step.sequences, DraftChain::kSlots)});
}

void OpWatcher::extend(const StepView& step, const ExtendOp& op) {
  inner_.drafting().extend(step, op);
  report("drafting.extend", kExact, {ids(op.link.tokens, step.sequences)});
}

void OpWatcher::route(const StepView& step, const RouteOp& op) {
  inner_.experts().route(step, op);
  const int chosen = op.shape.chosen;
  report("experts.route", step, kRounded, {{Kind::Ids, op.choices, 0, chosen, chosen}, array(op.weights)});
}

/// A record that is fetched wrongly shows in the mix.
void OpWatcher::admit(const StepView& step, const AdmitOp& op) {
  inner_.experts().admit(step, op);
  report("experts.admit", kExact, {ids(op.records.places, op.shape.count)});
}

void OpWatcher::mix(const StepView& step, const MixOp& op) {
  inner_.experts().mix(step, op);
  report("experts.mix", step, kChain, {array(op.out)});
}

void OpWatcher::cut_patches(const CutPatchesOp& op) {
  inner_.vision().cut_patches(op);
  report("vision.cut_patches", kRounded, {array(op.out, op.rows)});
}

void OpWatcher::write_positions(const PatchPositionsOp& op) {
  inner_.vision().write_positions(op);
  report("vision.write_positions", kRounded, {array(op.out, op.grid.patches())});
}

void OpWatcher::layer_norm(const LayerNormOp& op) {
  inner_.vision().layer_norm(op);
  report("vision.layer_norm", kRounded, {array(op.out, op.rows)});
}

void OpWatcher::affine(const AffineOp& op) {
  inner_.vision().affine(op);
  const bool floats = op.result == AffineResult::Floats || op.result == AffineResult::Added;
  const int width = op.weights.outputs;
  report("vision.affine", kSum, {{floats ? Kind::Floats : Kind::Operand, op.out, op.rows, width, width}});
}

void OpWatcher::rotate(const PatchHeads& heads) {
  inner_.vision().rotate(heads);
  report("vision.rotate", kRounded, {array(heads.qkv, heads.grid.patches())});
}

void OpWatcher::attend(const PatchAttentionOp& op) {
  inner_.vision().attend(op);
  report("vision.attend", kChain, {array(op.out, op.rows)});
}

}  // namespace bellows::doctor
