#include "tests/runtime/suite/reference.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "runtime/dropout.h"

namespace deeppipe::suite {
namespace {

// Calls body(row, col) for each element.
template <typename Body>
void ForEach(const Values& shape, const Body& body) {
  for (int row = 0; row < shape.rows; ++row) {
    for (int col = 0; col < shape.cols; ++col) body(row, col);
  }
}

double MaskAt(const Dropout& dropout, int row, int col) {
  if (dropout.threshold == 0) return 1;
  const auto draws = DropoutDraws(kHeader, dropout.site, row, col / kDrawsPerBlock);
  return DrawAt(draws, col % kDrawsPerBlock) >= dropout.threshold ? dropout.scale : 0;
}

// An approximation of it is judged by its absolute error.
Real NormalCumulative(double x) { return {std::erfc(-x / std::numbers::sqrt2) / 2, 1}; }

Real Slope(Activation activation, double kept) {
  if (activation == Activation::kRelu) return kept > 0 ? 1 : 0;
  return NormalCumulative(kept) +
         kept * std::exp(-kept * kept / 2) / std::sqrt(2 * std::numbers::pi);
}

struct Softmax {
  explicit Softmax(const std::vector<Real>& scores) {
    const double largest = std::ranges::max(scores, {}, &Real::value).value;
    double sum = 0;
    for (const Real& score : scores) sum += std::exp(score.value - largest);
    log_sum = {largest + std::log(sum), 1 + std::log(sum)};
    for (const Real& score : scores) {
      log_sum.magnitude += std::exp(score.value - log_sum.value) * score.magnitude;
    }
    // An exponent's absolute error is its power's relative error.
    for (const Real& score : scores) {
      const double weight = std::exp(score.value - log_sum.value);
      weights.emplace_back(weight, weight * (score.magnitude + log_sum.magnitude));
    }
  }

  Real log_sum;
  std::vector<Real> weights;
};

struct AttentionInputs {
  Values q, k, v, d_out;
};

// One query of one head, and the keys that it sees.
struct Query {
  int row;
  int head;
  RowSpan keys;
};

// Tensor cores take the weights and their gradients as operands, so those may be rounded.
void Attend(const AttentionArgs& args, const AttentionInputs& in, const Query& query,
            AttentionResults& results) {
  const int width = in.q.cols / args.heads;
  const int first = query.head * width;
  const int shift = query.head / args.group() * width - first;  // To the keys' columns.
  const double scale = 1 / std::sqrt(width);
  const auto dot = [&](const Values& by_query, const Values& by_key, int key) {
    Real sum;
    for (int i = first; i < first + width; ++i) {
      sum += by_query(query.row, i) * by_key(query.keys.first + key, i + shift);
    }
    return sum;
  };
  const auto mask = [&](int key) {
    return MaskAt(args.dropout, query.row * args.heads + query.head, key);
  };
  std::vector<Real> scores(query.keys.length);
  for (int key = 0; key < query.keys.length; ++key) scores[key] = dot(in.q, in.k, key) * scale;
  const Softmax softmax(scores);
  results.log_sum(query.row, query.head) = softmax.log_sum;
  for (int key = 0; key < query.keys.length; ++key) {
    const Real weight = Rounded(softmax.weights[key] * mask(key), args.q.dtype);
    for (int i = first; i < first + width; ++i) {
      results.out(query.row, i) += weight * in.v(query.keys.first + key, i + shift);
    }
  }
  if (!in.d_out) return;
  Real mean;
  for (int i = first; i < first + width; ++i)
    mean += in.d_out(query.row, i) * Rounded(results.out(query.row, i), args.q.dtype);
  for (int key = 0; key < query.keys.length; ++key) {
    const int row = query.keys.first + key;
    const Real weight = Rounded(softmax.weights[key] * mask(key), args.q.dtype);
    const Real d_score = Rounded(
        softmax.weights[key] * (dot(in.d_out, in.v, key) * mask(key) - mean) * scale, args.q.dtype);
    for (int i = first; i < first + width; ++i) {
      results.dq(query.row, i) += d_score * in.k(row, i + shift);
      results.dk(row, i + shift) += d_score * in.q(query.row, i);
      results.dv(row, i + shift) += weight * in.d_out(query.row, i);
    }
  }
}

double GateOf(Device& device, const Tensor& gate) {
  return gate ? device.Read(gate)(0, 0).value : 1;
}

}  // namespace

Values ExpectedSums(Device& device, const LinearArgs& args) {
  const Values x = device.Read(args.x);
  const Values weight = device.Read(args.weight);
  const Values bias = device.Read(args.bias);
  Values y(x.rows, weight.rows);
  ForEach(y, [&](int row, int col) {
    if (bias) y(row, col) = bias(0, col);
    for (int k = 0; k < x.cols; ++k) y(row, col) += x(row, k) * weight(col, k);
  });
  return y;
}

Values Activated(Values values, Activation activation) {
  for (Real& element : values.elements) {
    if (activation == Activation::kRelu) element.value = std::max(element.value, 0.0);
    if (activation == Activation::kGelu) element = element * NormalCumulative(element.value);
  }
  return values;
}

Values Expected(Device& device, const LinearBackwardInputArgs& args) {
  const Values dy = device.Read(args.dy);
  const Values weight = device.Read(args.weight);
  const Values kept = device.Read(args.kept);
  Values dx = args.accumulate ? device.Read(args.dx) : Values(dy.rows, weight.cols);
  ForEach(dx, [&](int row, int col) {
    for (int k = 0; k < dy.cols; ++k) dx(row, col) += dy(row, k) * weight(k, col);
    // A library may round the product before the slope is applied.
    if (kept)
      dx(row, col) =
          Rounded(dx(row, col), args.dx.dtype) * Slope(args.activation, kept(row, col).value);
  });
  return dx;
}

Values Expected(Device& device, const LinearBackwardWeightArgs& args) {
  const Values x = device.Read(args.x);
  const Values dy = device.Read(args.dy);
  Values d_weight = device.Read(args.d_weight);
  ForEach(dy, [&](int row, int out) {
    for (int in = 0; in < x.cols; ++in) d_weight(out, in) += dy(row, out) * x(row, in);
  });
  return d_weight;
}

Values WithRowsAdded(Values before, const Values& rows, DType stored) {
  if (before)
    ForEach(rows, [&](int row, int col) { before(0, col) += Rounded(rows(row, col), stored); });
  return before;
}

AttentionResults Expected(Device& device, const AttentionBackwardArgs& args) {
  const AttentionArgs& forward = args.forward;
  const AttentionInputs in = {device.Read(forward.q), device.Read(forward.k),
                              device.Read(forward.v), device.Read(args.d_out)};
  const Values by_query(in.q.rows, in.q.cols);
  const Values by_key(in.k.rows, in.k.cols);
  AttentionResults results = {by_query, Values(in.q.rows, forward.heads), by_query, by_key, by_key};
  const int sequences = device.Get(forward.batch, 1)[0].sequences;
  const std::vector<RowSpan> queries = device.Get(forward.queries, sequences);
  const std::vector<RowSpan> keys = device.Get(forward.keys, sequences);
  for (int sequence = 0; sequence < sequences; ++sequence) {
    for (int i = 0; i < queries[sequence].length; ++i) {
      RowSpan seen = keys[sequence];
      if (forward.causal) seen.length += i + 1 - queries[sequence].length;
      for (int head = 0; head < forward.heads; ++head) {
        Attend(forward, in, {queries[sequence].first + i, head, seen}, results);
      }
    }
  }
  return results;
}

Values Expected(Device& device, const RotateArgs& args) {
  const Values from = device.Read(args.from);
  const Values table = device.Read(args.table);
  const std::vector<int32_t> positions = device.Get(args.positions, from.rows);
  Values to = from;
  if (!table) return to;
  const int half = table.cols / 2;
  ForEach(to, [&](int row, int col) {
    const bool first = col % table.cols < half;
    const Real sine = table(positions[row], half + col % half) * (first != args.inverse ? -1 : 1);
    to(row, col) = from(row, col) * table(positions[row], col % half) +
                   from(row, first ? col + half : col - half) * sine;
  });
  return to;
}

SwiGluResults Expected(Device& device, const SwiGluArgs& args) {
  const Values projected = device.Read(args.projected);
  const Values d_out = device.Read(args.d_out);
  const int width = args.out.cols;
  SwiGluResults results = {Values(projected.rows, width), projected};
  ForEach(results.out, [&](int row, int col) {
    const Real gate = projected(row, col);
    const Real up = projected(row, width + col);
    // As with GELU, the curve is judged by its absolute error.
    const Real sigmoid = {1 / (1 + std::exp(-gate.value)), 1};
    results.out(row, col) = gate * sigmoid * up;
    if (!d_out) return;
    results.d_projected(row, col) =
        d_out(row, col) * up * (sigmoid + gate * sigmoid * (Real(1) - sigmoid));
    results.d_projected(row, width + col) = d_out(row, col) * gate * sigmoid;
  });
  return results;
}

AddNormResults Expected(Device& device, const AddNormArgs& args) {
  const Values branch = device.Read(args.branch);
  const Values gain = device.Read(args.gain);
  const Values bias = device.Read(args.bias);
  const double gate = GateOf(device, args.gate);
  Values sum = device.Read(args.residual);
  ForEach(sum, [&](int row, int col) {
    sum(row, col) = sum(row, col) * args.alpha;
    if (branch) sum(row, col) += branch(row, col) * gate * MaskAt(args.dropout, row, col);
  });
  AddNormResults results = {sum, sum, sum, Values(sum.rows, 1)};
  if (!gain) return results;
  for (int row = 0; row < sum.rows; ++row) {
    Real mean;
    double variance = 0;
    for (int col = 0; col < sum.cols && bias; ++col) mean += sum(row, col) * (1.0 / sum.cols);
    for (int col = 0; col < sum.cols; ++col) {
      variance += std::pow(sum(row, col).value - mean.value, 2) / sum.cols;
    }
    double size = 0;
    for (int col = 0; col < sum.cols; ++col) size += sum(row, col).magnitude / sum.cols;
    const double inverse = 1 / std::sqrt(variance + args.epsilon);
    results.inverse_deviation(row, 0) = {inverse, inverse * (1 + inverse * size)};
    for (int col = 0; col < sum.cols; ++col) {
      results.normalized(row, col) = (sum(row, col) - mean) * inverse;
      results.out(row, col) = results.normalized(row, col) * gain(0, col);
      if (bias) results.out(row, col) += bias(0, col);
    }
  }
  return results;
}

AddNormGradients Expected(Device& device, const AddNormBackwardArgs& args) {
  const Values d_out = device.Read(args.d_out);
  const Values d_sum = device.Read(args.d_sum);
  const Values branch = device.Read(args.branch);
  const Values gain = device.Read(args.gain);
  const Values normalized = device.Read(args.normalized);
  const Values inverse = device.Read(args.inverse_deviation);
  const double gate = GateOf(device, args.gate);
  const Values zeros(d_out.rows, d_out.cols);
  AddNormGradients results = {zeros, zeros, device.Read(args.d_gate), device.Read(args.d_gain),
                              device.Read(args.d_bias)};
  Values mean(d_out.rows, 1);
  Values projection(d_out.rows, 1);
  ForEach(normalized, [&](int row, int col) {
    results.d_gain(0, col) += d_out(row, col) * normalized(row, col);
    if (args.d_bias) results.d_bias(0, col) += d_out(row, col);
    const Real share = d_out(row, col) * gain(0, col) * (1.0 / d_out.cols);
    if (args.d_bias) mean(row, 0) += share;
    projection(row, 0) += share * normalized(row, col);
  });
  ForEach(d_out, [&](int row, int col) {
    Real d = d_out(row, col);
    if (gain) {
      d = (d * gain(0, col) - mean(row, 0) - normalized(row, col) * projection(row, 0)) *
          inverse(row, 0);
    }
    if (d_sum) d += d_sum(row, col);
    const Real masked = d * MaskAt(args.dropout, row, col);
    results.d_residual(row, col) += d * args.alpha;
    results.d_branch(row, col) = masked * gate;
    if (branch) results.d_gate(0, 0) += masked * branch(row, col);
  });
  return results;
}

Values Expected(Device& device, const ApplyGainArgs& args) {
  const Values gain = device.Read(args.gain);
  const Values bias = device.Read(args.bias);
  Values out = device.Read(args.normalized);
  ForEach(out, [&](int row, int col) {
    out(row, col) = out(row, col) * gain(0, col) + (bias ? bias(0, col) : Real());
  });
  return out;
}

Values Expected(Device& device, const EmbedArgs& args) {
  const Values table = device.Read(args.table);
  const Values position_table = device.Read(args.position_table);
  const std::vector<int32_t> tokens = device.Get(args.tokens, args.out.rows);
  const std::vector<int32_t> positions = device.Get(args.positions, args.out.rows);
  Values out(args.out.rows, args.out.cols);
  ForEach(out, [&](int row, int col) {
    if (tokens[row] == kNoToken) return;
    const Real position = position_table ? position_table(positions[row], col) : Real();
    out(row, col) =
        (table(tokens[row], col) * args.scale + position) * MaskAt(args.dropout, row, col);
  });
  return out;
}

Values Expected(Device& device, const EmbedBackwardArgs& args) {
  const Values d_out = device.Read(args.d_out);
  const std::vector<int32_t> tokens = device.Get(args.tokens, d_out.rows);
  Values d_table = device.Read(args.d_table);
  ForEach(d_out, [&](int row, int col) {
    if (tokens[row] == kNoToken) return;
    d_table(tokens[row], col) += d_out(row, col) * args.scale * MaskAt(args.dropout, row, col);
  });
  return d_table;
}

std::vector<Values> Expected(Device& device, const SlicedLogits& sliced, DType operand) {
  const auto rows = static_cast<int>(sliced.targets.size());
  const double smoothing = sliced.smoothing;
  std::vector<Values> slices;
  std::vector<Values> results = {Values(rows, 2)};
  for (const Tensor& slice : sliced.slices) {
    slices.push_back(device.Read(slice));
    results.emplace_back(rows, slice.cols);
  }
  for (int row = 0; row < rows; ++row) {
    const int32_t target = sliced.targets[row];
    if (target == kNoToken) continue;
    std::vector<Real> logits;
    for (const Values& slice : slices) {
      for (int col = 0; col < slice.cols; ++col) logits.push_back(slice(row, col));
    }
    const Softmax softmax(logits);
    results[0](row, 1) = softmax.log_sum - logits[target];
    int token = 0;
    for (Values& gradient : std::span(results).subspan(1)) {
      for (int col = 0; col < gradient.cols; ++col, ++token) {
        const double spread = smoothing / static_cast<double>(logits.size());
        const double wanted = spread + (token == target ? 1 - smoothing : 0);
        results[0](row, 0) += (softmax.log_sum - logits[token]) * wanted;
        // The target's gradient does not come from its stored exponential.
        const Real weight =
            Rounded(softmax.weights[token], token == target ? DType::kF32 : operand);
        gradient(row, col) = (weight - wanted) * kHeader.loss_scale;
      }
    }
  }
  return results;
}

AdamState Expected(Device& device, const AdamWArgs& args, AdamState state) {
  const AdamScalars scalars = device.Get(args.scalars, 1)[0];
  for (const Segment& segment : device.Get(args.segments, args.count)) {
    const double rate = double{scalars.lr} * segment.lr_scale;
    for (int64_t i = segment.first; i < segment.first + segment.size; ++i) {
      const Real g = state.gradients.elements[i] * scalars.gradient_scale;
      state.gradients.elements[i] = 0;
      if (scalars.skip != 0) continue;
      Real& m = state.first_moments.elements[i];
      Real& v = state.second_moments.elements[i];
      Real& w = state.weights.elements[i];
      m = m * args.beta1 + g * (1.0 - args.beta1);
      v = v * args.beta2 + g * g * (1.0 - args.beta2);
      w = w * (segment.decays ? 1 - rate * args.weight_decay : 1) -
          m * (rate * scalars.correction1 /
               (std::sqrt(scalars.correction2 * v.value) + args.epsilon));
    }
  }
  return state;
}

}  // namespace deeppipe::suite
