#include "backend/delta_rule_mixer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace bellows::test {
namespace {

using Vector = std::vector<double>;

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

Vector convolved(const DeltaProblem& problem, const Values& rows, int position, int head) {
  Vector result;
  for (int column = head * problem.shape.head_dim; std::ssize(result) < problem.shape.head_dim; ++column) {
    double sum = 0;
    for (int tap = std::max(3 - position, 0); tap < 4; ++tap) {
      sum += double{problem.conv.at(column, tap)} * rows.at(position - 3 + tap, column);
    }
    result.push_back(sum * sigmoid(sum));
  }
  return result;
}

Vector with_length(Vector vector, double length) {
  const double scale = length / std::sqrt(dot(vector, vector) + 1e-6);
  for (double& element : vector) element *= scale;
  return vector;
}

Vector decays(const DeltaProblem& problem, std::span<const float> row, int head) {
  const DeltaShape& shape = problem.shape;
  Vector result;
  for (int channel = head * shape.head_dim; std::ssize(result) < shape.head_dim; ++channel) {
    double input = problem.decay_bias.data[shape.channel_decay() ? channel : head];
    if (!shape.channel_decay()) input += row[shape.decay_column() + head];
    for (int i = 0; i < shape.decay_rank; ++i) {
      input += double{problem.decay_up.at(channel, i)} * row[shape.decay_column() + i];
    }
    result.push_back(std::pow(sigmoid(-input), -problem.decay_rate.data[head]));
  }
  return result;
}

void run_head(const DeltaProblem& problem, const Values& rows, int head, Values& out) {
  const DeltaShape& shape = problem.shape;
  const int dim = shape.head_dim;
  const int key_head = head * shape.key_heads / shape.value_heads;
  std::vector<Vector> state(dim, Vector(dim));
  for (int t = 0; t < rows.rows; ++t) {
    const Vector q = with_length(convolved(problem, rows, t, key_head), 1 / std::sqrt(dim));
    const Vector k = with_length(convolved(problem, rows, t, shape.key_heads + key_head), 1);
    const Vector v = convolved(problem, rows, t, 2 * shape.key_heads + head);
    const Vector decay = decays(problem, rows.row(t), head);
    const double beta = sigmoid(rows.at(t, shape.beta_column() + head));
    Vector read(dim);
    for (int i = 0; i < dim; ++i) {
      double* cells = state[i].data();
      std::transform(cells, cells + dim, decay.data(), cells, std::multiplies());
      const double u = beta * (v[i] - dot(state[i], k));
      for (int j = 0; j < dim; ++j) cells[j] += u * k[j];
      read[i] = dot(state[i], q);
    }
    const double rms = std::sqrt(dot(read, read) / dim + shape.norm_eps);
    for (int i = 0; i < dim; ++i) {
      const double z = rows.at(t, shape.gate_column() + head * dim + i);
      out.at(t, head * dim + i) = static_cast<float>(read[i] / rms * problem.norm.data[i] * z * sigmoid(z));
    }
  }
}

StepLimits limits_for(const DeltaProblem& problem, int prompt_rows, int step_rows) {
  const auto sequences = static_cast<int>(problem.projected.size());
  return {.prompt_rows = prompt_rows,
          .reply_rows = kMaxReplyRows,
          .reply_rows_per_sequence = step_rows,
          .sequences = sequences};
}

}  // namespace

DeltaProblem::DeltaProblem(const DeltaShape& mixer_shape, const std::vector<int>& lengths)
    : shape(mixer_shape),
      conv(random_values(shape.conv_width(), DeltaShape::kConvTaps, 1, 0.5F)),
      decay_rate(random_values(1, shape.value_heads, 2, 0.25F, -1)),
      decay_bias(
          random_values(1, shape.channel_decay() ? shape.output_width() : shape.value_heads, 3, 2, -4)),
      norm(random_values(1, shape.head_dim, 4, 0.2F, 1)) {
  if (shape.channel_decay()) {
    const float deviation = 1 / std::sqrt(static_cast<float>(shape.decay_rank));
    decay_up = random_values(shape.output_width(), shape.decay_rank, 5, deviation).rounded();
  }
  for (const int length : lengths) {
    Values& rows =
        projected.emplace_back(random_values(length, shape.projected_width(), 6 + projected.size()));
    for (int t = 0; t < length; ++t) {
      for (int column = shape.decay_column(); column < shape.beta_column(); ++column) {
        rows.at(t, column) = Bf16::from(rows.at(t, column)).value();
      }
    }
  }
}

Values DeltaProblem::outputs_by_formula() const {
  Values all;
  for (const Values& rows : projected) {
    Values out = Values::filled(rows.rows, shape.output_width(), 0);
    for (int head = 0; head < shape.value_heads; ++head) run_head(*this, rows, head, out);
    all.append(out);
  }
  return all;
}

Values DeltaProblem::ungated(Values outputs) const {
  Values gates;
  for (const Values& rows : projected) gates.append(rows.columns(shape.gate_column(), shape.output_width()));
  for (size_t i = 0; i < outputs.data.size(); ++i) {
    const double z = gates.data.at(i);
    if (const double gate = z * sigmoid(z); gate != 0) outputs.data[i] /= static_cast<float>(gate);
  }
  return outputs;
}

Mixer::Mixer(Rig& rig, const DeltaProblem& problem, int prompt_rows, int step_rows)
    : rig_(rig),
      problem_(problem),
      limits_(limits_for(problem, prompt_rows, step_rows)),
      pages_(rig, problem.shape, limits_),
      sequences_(problem.projected.size()) {
  const int rows = std::max(prompt_rows, limits_.reply_rows);
  op_ = {.shape = problem.shape,
         .weights = {.conv = rig.upload(problem.conv.data),
                     .decay_up = problem.shape.channel_decay() ? rig.operand(problem.decay_up).data : nullptr,
                     .decay_rate = rig.upload(problem.decay_rate.data),
                     .decay_bias = rig.upload(problem.decay_bias.data),
                     .norm = rig.upload(problem.norm.data)},
         .cache = pages_.cache,
         .projected = rig.float_rows(rows, problem.shape.projected_width()),
         .out = rig.operand(rows, problem.shape.output_width())};
  rig.set_scratch_for(problem.shape, limits_);
}

void Mixer::prompt(const std::vector<Turn>& turns) {
  rig_.backend().delta_rule(pages_.step(RowClass::Prompt, begin(turns)), op_);
  commit(turns, RowClass::Prompt);
}

void Mixer::reply(const std::vector<Turn>& turns, Padding padding) {
  rig_.backend().delta_rule(pages_.step(RowClass::Reply, begin(turns), padding), op_);
  commit(turns, RowClass::Reply);
}

void Mixer::replay(const std::vector<Turn>& turns) {
  if (!recording_) {
    const Padding room{.rows = limits_.sequences * limits_.reply_rows_per_sequence,
                       .spans = limits_.sequences};
    recorded_step_ = pages_.step(RowClass::Reply, {}, room);
    recording_ = rig_.backend().record([this] { rig_.backend().delta_rule(recorded_step_, op_); });
  }
  pages_.rewrite(recorded_step_, begin(turns));
  recording_->replay();
  commit(turns, RowClass::Reply);
}

Values Mixer::outputs() const {
  Values all;
  for (const Progress& sequence : sequences_) all.append(sequence.outputs);
  return all;
}

Values Mixer::state(int sequence) {
  reply({{.sequence = sequence}});
  return pages_.read(sequence, pages_.cache.state, 0, problem_.shape.value_heads);
}

std::vector<SequenceRows> Mixer::begin(const std::vector<Turn>& turns) {
  std::vector<SequenceRows> spans;
  Values input;
  for (const Turn& turn : turns) {
    const Progress& progress = sequences_.at(turn.sequence);
    const int position = progress.outputs.rows;
    spans.push_back({turn.sequence, position, turn.rows + turn.rejected, progress.pending});
    input.append(problem_.projected[turn.sequence].slice(position, turn.rows));
    input.append(random_values(turn.rejected, input.width, 1000 + position, 3));
  }
  if (input.rows > 0) rig_.write(op_.projected, input);
  rig_.poison(op_.out.data,
              static_cast<size_t>(input.rows) * op_.out.width * rig_.backend().operand_element_bytes());
  rig_.poison_scratch();
  return spans;
}

void Mixer::commit(const std::vector<Turn>& turns, RowClass row_class) {
  int rows = 0;
  for (const Turn& turn : turns) rows += turn.rows + turn.rejected;
  const Values out = rig_.read(op_.out, rows);
  int first_row = 0;
  for (const Turn& turn : turns) {
    sequences_[turn.sequence].outputs.append(out.slice(first_row, turn.rows));
    int& pending = sequences_[turn.sequence].pending;
    pending = rows_left_pending(op_.cache.log_rows, row_class,
                                {.rows = turn.rows + turn.rejected, .pending = pending});
    if (row_class == RowClass::Reply) pending += turn.rows;
    first_row += turn.rows + turn.rejected;
  }
}

}  // namespace bellows::test
