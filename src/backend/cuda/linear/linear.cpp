#include "backend/cuda/linear/linear.h"

#include <algorithm>

#include "backend/cuda/device.h"
#include "backend/cuda/linear/products.h"
#include "backend/cuda/linear/repack.h"
#include "base/error.h"

namespace bellows::cuda {
namespace {

struct PanelSource {
  Panel panel;
  const StoredMatrix* matrix;
  int first_row;
};

/// The spec's panels in order of their results, without addresses.
std::vector<PanelSource> cut_panels(const LinearSpec& spec) {
  std::vector<PanelSource> sources;
  int first_column = 0;
  for (const StoredMatrix& matrix : spec.matrices) {
    require(matrix.cols() % 8 == 0 && (!spec.gated || matrix.rows() % 8 == 0),
            "{} is {} x {}, and the GPU needs multiples of 8: pass --device cpu", matrix.name(),
            matrix.rows(), matrix.cols());
    const WeightFormat format = matrix.format();
    for (int row = 0; row < matrix.rows(); row += kPanelRows) {
      const Panel panel{
          .column = first_column + row,
          .rows = static_cast<int16_t>(std::min(kPanelRows, matrix.rows() - row)),
          .bits = static_cast<int8_t>(format.bits),
          .scale_sets = static_cast<int8_t>(format.packed() ? 2 * kSlabColumns / format.group : 0)};
      sources.push_back({panel, &matrix, row});
    }
    if (!spec.gated) first_column += matrix.rows();
  }
  std::ranges::stable_sort(sources, {}, [](const PanelSource& source) { return source.panel.column; });
  return sources;
}

/// The parts of a Linear's device memory.
struct Placement {
  Placement(ScratchLayout& layout, std::span<const PanelSource> sources)
      : panels(layout.take<Panel>(sources.size())),
        pieces(layout.take<Piece>(WorkPlan::max_pieces(sources.size()))),
        first_pieces(layout.take<int32_t>(WorkPlan::kMaxBlocks + 1)),
        arrivals(layout.take<int32_t>(WorkPlan::max_pieces(sources.size()) * kPanelStrips)) {
    for (const PanelSource& source : sources) {
      records.push_back(layout.take<std::byte>(panel_bytes(source.panel, source.matrix->cols())));
    }
  }

  Panel* panels;
  Piece* pieces;
  int32_t* first_pieces;
  int32_t* arrivals;
  std::vector<std::byte*> records;
};

template <typename T>
T* upload(const Device& device, T* destination, const std::vector<T>& values) {
  copy_to_device(device, destination, std::as_bytes(std::span(values)));
  return destination;
}

bool has_fused_prompt_product(const Device& device) { return device.capability == 90; }

}  // namespace

size_t linear_bytes(const LinearSpec& spec) {
  ScratchLayout layout;
  const Placement placement(layout, cut_panels(spec));
  return layout.bytes();
}

size_t linear_scratch_bytes(const Device& device, const LinearSpec& spec, const StepLimits& limits) {
  const size_t reply = reply_scratch_bytes(cut_panels(spec).size(), limits.reply_rows);
  if (!spec.prompt_rows || has_fused_prompt_product(device)) return reply;
  return std::max(reply, expanded_scratch_bytes(spec.output_width(), spec.input_width()));
}

std::unique_ptr<Linear> load_linear(const Device& device, const LinearSpec& spec,
                                    std::span<std::byte> memory) {
  auto linear = std::make_unique<DeviceLinear>();
  linear->input_width = spec.input_width();
  linear->output_width = spec.output_width();
  linear->gated = spec.gated;

  const std::vector<PanelSource> sources = cut_panels(spec);
  ScratchLayout layout(memory);
  const Placement placement(layout, sources);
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

  const WorkPlan plan = plan_work(linear->panels, linear->input_width, spec.gated, device.multiprocessors);
  linear->blocks = static_cast<int>(plan.first_pieces.size()) - 1;
  linear->piece_count = static_cast<int>(plan.pieces.size());
  linear->device_panels = upload(device, placement.panels, linear->panels);
  linear->pieces = upload(device, placement.pieces, plan.pieces);
  linear->first_pieces = upload(device, placement.first_pieces, plan.first_pieces);
  linear->arrivals =
      upload(device, placement.arrivals, std::vector<int32_t>(plan.pieces.size() * kPanelStrips));
  return linear;
}

void project(const Context& context, const StepView& step, const Linear& linear, Operand input,
             ProductOut out) {
  const auto& loaded = static_cast<const DeviceLinear&>(linear);
  if (step.rows == 0) return;
  if (step.row_class == RowClass::Reply) {
    multiply_reply(context, loaded, step.rows, input, out);
  } else if (has_fused_prompt_product(context.device)) {
    multiply_prompt_fused(context, loaded, step.rows, input, out);
  } else {
    multiply_prompt_expanded(context, loaded, step.rows, input, out);
  }
}

}  // namespace bellows::cuda
