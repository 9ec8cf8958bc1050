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
    if (panel.bits == 8) {
      panel.row_scales =
          reinterpret_cast<const float*>(panel.record(panel.record_count(linear->input_width)));
    }
    linear->panels.push_back(panel);
  }

  const WorkPlan plan = plan_work(linear->panels, linear->input_width, device.multiprocessors);
  linear->blocks = plan.blocks;
  linear->block_pieces = plan.block_pieces;
  linear->memory = memory;
  linear->device_panels = upload(device, placement.panels, linear->panels);
  linear->pieces = upload(device, placement.pieces, plan.pieces);
  for (size_t first = 0; first < plan.pieces.size(); first += plan.block_pieces) {
    const Piece& piece = plan.pieces[first];
    linear->block_starts.push_back(
        static_cast<uint32_t>((piece.panel.record(piece.first_record) - memory.data()) / 16));
  }
  return linear;
}

void project(const Context& context, const StepView& step, const Linear& linear, const Linear* next,
             Operand input, ProductOut out) {
  const auto& loaded = static_cast<const DeviceLinear&>(linear);
  if (step.rows == 0) return;
  if (step.row_class == RowClass::Reply) {
    multiply_reply(context, loaded, static_cast<const DeviceLinear*>(next), step.rows, input, out);
  } else if (has_fused_prompt_product(context.device.capability)) {
    multiply_prompt_fused(context, loaded, step.rows, input, out);
  } else {
    multiply_prompt_expanded(context, loaded, step.rows, input, out);
  }
}

}  // namespace bellows::cuda
