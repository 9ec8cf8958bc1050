#include "backend/cuda/linear/linear.h"

#include <algorithm>

#include "backend/cuda/device.h"
#include "backend/cuda/linear/placement.h"
#include "backend/cuda/linear/products.h"
#include "backend/cuda/linear/repack.h"

namespace bellows::cuda {
namespace {

template <typename T>
T* upload(const Device& device, T* destination, const std::vector<T>& values) {
  copy_to_device(device, destination, std::as_bytes(std::span(values)));
  return destination;
}

/// Plans the reply product over `panels`. `pieces` is device memory.
void share_work(const Device& device, DeviceLinear& linear, std::span<const Panel> panels, Piece* pieces) {
  const WorkPlan plan = plan_work(panels, linear.input_width, device.multiprocessors);
  linear.blocks = plan.blocks;
  require(plan.block_pieces <= WorkPlan::kMaxBlockPieces,
          "a matrix has too many rows for a GPU with {} multiprocessors: pass --device cpu",
          device.multiprocessors);
  linear.block_pieces = plan.block_pieces;
  size_t bytes = 0;
  for (const Piece& piece : plan.pieces)
    bytes += static_cast<size_t>(piece.records) * piece.panel.record_bytes();
  linear.mean_share_bytes = static_cast<int>(bytes / plan.blocks / 16 * 16);
  linear.pieces = upload(device, pieces, plan.pieces);
  // A whole warp must add up each half of a panel.
  linear.takes_norm = !linear.with_blocks && std::ranges::none_of(plan.pieces, [](const Piece& piece) {
    return piece.direct() || (piece.panel.column | piece.panel.rows) % SplitNorm::kColumns != 0;
  });
  linear.block_starts.clear();
  for (size_t first = 0; first < plan.pieces.size(); first += plan.block_pieces) {
    const Piece& piece = plan.pieces[first];
    linear.block_starts.push_back(
        static_cast<uint32_t>((piece.panel.record(piece.first_record) - linear.memory.data()) / 16));
  }
  const Panel& last = panels.back();
  linear.block_starts.push_back(static_cast<uint32_t>(
      (last.record(last.record_count(linear.input_width)) - linear.memory.data()) / 16));
}

}  // namespace

std::unique_ptr<Linear> load_linear(const Device& device, const LinearSpec& spec,
                                    std::span<std::byte> memory) {
  auto linear = std::make_unique<DeviceLinear>();
  linear->input_width = spec.input_width();
  linear->gated = spec.gated;

  const std::vector<PanelSource> sources = cut_panels(spec);
  Arena arena(memory);
  const Placement placement(arena, sources, linear->input_width);
  Repacker repacker;
  for (size_t i = 0; i < sources.size(); ++i) {
    auto [panel, matrix, first_row] = sources[i];
    copy_to_device(device, placement.records[i], repacker.repack(*matrix, first_row, panel));
    panel.records = placement.records[i];
    if (panel.has_row_scales()) {
      panel.row_scales =
          reinterpret_cast<const float*>(panel.record(panel.record_count(linear->input_width)));
    }
    linear->panels.push_back(panel);
  }

  linear->with_blocks = std::ranges::any_of(linear->panels, &Panel::in_blocks);
  linear->memory = memory;
  linear->device_panels = upload(device, placement.panels, linear->panels);
  share_work(device, *linear, linear->panels, placement.pieces);
  return linear;
}

std::unique_ptr<Linear> without_outputs(const Device& device, const Linear& linear, int first, int end,
                                        std::span<std::byte> memory) {
  auto view = std::make_unique<DeviceLinear>(static_cast<const DeviceLinear&>(linear));
  std::vector<Panel> kept = view->panels;
  std::erase_if(
      kept, [&](const Panel& panel) { return panel.column >= first && panel.column + panel.rows <= end; });
  share_work(device, *view, kept, Arena(memory).take<Piece>(max_pieces(kept, view->input_width)));
  return view;
}

void project(const Context& context, const StepView& step, const Linear& linear, ProductChain* chain,
             Operand input, ProductOut out) {
  const auto& loaded = static_cast<const DeviceLinear&>(linear);
  if (step.rows == 0) return;
  if (step.row_class == RowClass::Reply) {
    multiply_reply(context, loaded, chain, step.rows, input, out);
  } else if (has_wgmma(context.device.capability)) {
    multiply_prompt_fused(context, loaded, step.rows, input, out);
  } else {
    multiply_prompt_expanded(context, loaded, step.rows, input, out);
  }
}

bool splits_norm(const StepView& step, const HandOverOp& op) {
  return step.row_class == RowClass::Reply && !op.keeps_norm &&
         static_cast<const DeviceLinear*>(op.mixer_out)->takes_norm &&
         static_cast<const DeviceLinear*>(op.gate_up)->takes_norm &&
         op.norm.out.width <= SplitNorm::kMostParts * SplitNorm::kColumns;
}

void hand_over_with_split_norm(const Context& context, const StepView& step, const HandOverOp& op,
                               ProductChain* chain) {
  if (step.rows == 0) return;
  const auto& first = static_cast<const DeviceLinear&>(*op.mixer_out);
  const auto& second = static_cast<const DeviceLinear&>(*op.gate_up);
  const SplitNorm norm{Arena(context.scratch).take<float>(size_t{SplitNorm::kMostParts} * step.rows),
                       op.norm};
  multiply_reply(context, first, chain, step.rows, op.mixed, {op.norm.addend.data, op.norm.addend.stride()},
                 norm);
  multiply_reply(context, second, chain, step.rows, op.norm.out, {op.hidden.data, op.hidden.width}, norm);
}

}  // namespace bellows::cuda
