// The operations of wide streams. Each backward pass is checked against central differences of the
// forward pass in double precision.
#include <algorithm>
#include <cmath>

#include "runtime/bf16.h"
#include "tests/runtime/suite/fixture.h"

namespace deeppipe::suite {
namespace {

using Doubles = std::vector<double>;
constexpr float kEpsilon = 1e-3F;

Doubles RowOf(Device& device, const Tensor& tensor, int row) {
  Doubles result;
  if (tensor.dtype == kF32) {
    for (const float value : device.Get(tensor.Row<float>(row), tensor.cols))
      result.push_back(value);
  } else {
    for (const Bf16 value : device.Get(tensor.Row<Bf16>(row), tensor.cols))
      result.push_back(ToFloat(value));
  }
  return result;
}

double Dot(std::span<const double> a, std::span<const double> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

double InverseRms(std::span<const double> values) {
  return 1 / std::sqrt(Dot(values, values) / static_cast<double>(values.size()) + kEpsilon);
}

Doubles Slopes(Doubles& values, FunctionRef<double()> loss) {
  constexpr double kStep = 1e-5;
  Doubles slopes;
  for (double& value : values) {
    const double before = std::exchange(value, value + kStep);
    const double above = loss();
    value = before - kStep;
    slopes.push_back((above - loss()) / (2 * kStep));
    value = before;
  }
  return slopes;
}

void ExpectNear(const char* name, const Doubles& actual, const Doubles& expected,
                DType dtype = kF32) {
  const double size = std::sqrt(Dot(expected, expected) / static_cast<double>(expected.size()));
  for (size_t i = 0; i < expected.size(); ++i) {
    const double rounding = dtype == kF32 ? 0 : kBf16Error * std::abs(expected[i]);
    ASSERT_NEAR(actual[i], expected[i], 1e-4 * (1 + size) + rounding) << name << " " << i;
  }
}

// Values that any precision holds exactly, in fp32.
Tensor Exact(Device& device, int rows, int cols) {
  const Tensor tensor = device.Blank(kF32, rows, cols);
  device.Write(tensor, device.Read(device.Random(DType::kBf16, rows, cols)));
  return tensor;
}

// One row of a sublayer's read and write.
struct Connection {
  StreamGates shape;
  Doubles streams, logits, scales, biases, branch;
  Doubles read, written;

  Doubles Gates() const {
    const int n = shape.streams;
    Doubles gates(shape.count());
    for (int k = 0; k < shape.count(); ++k) {
      const double power =
          std::exp(scales[std::min(k / n, 2)] * InverseRms(streams) * logits[k] + biases[k]);
      gates[k] = k < n ? power / (1 + power) + 1e-6 : k < 2 * n ? 2 * power / (1 + power) : power;
    }
    for (int step = 0; step < 40 && shape.mixes(); ++step) {
      for (int line = 0; line < n; ++line) {
        const auto at = [&](int i) {
          return step % 2 == 0 ? shape.Mix(line, i) : shape.Mix(i, line);
        };
        double sum = 0;
        for (int i = 0; i < n; ++i) sum += gates[at(i)];
        for (int i = 0; i < n; ++i) gates[at(i)] = gates[at(i)] / sum + (step == 0 ? 1e-6 : 0);
      }
    }
    return gates;
  }

  void Run() {
    const Doubles gates = Gates();
    const size_t hidden = branch.size();
    read.assign(hidden, 0);
    written = shape.mixes() ? Doubles(streams.size()) : streams;
    for (size_t at = 0; at < streams.size(); ++at) {
      const auto i = static_cast<int>(at / hidden);
      read[at % hidden] += gates[i] * streams[at];
      written[at] += gates[shape.streams + i] * branch[at % hidden];
      for (int j = 0; j < shape.streams && shape.mixes(); ++j)
        written[at] += gates[shape.Mix(j, i)] * streams[j * hidden + at % hidden];
    }
  }
};

TEST_P(OperationTest, StreamsAreReadAndWrittenThroughTheirGatesInBothPasses) {
  struct Case {
    int rows, hidden, streams, parts;
  };
  for (const Case own :
       {Case{18, 16, 4, 3}, {9, 37, 4, 2}, {2, 261, 2, 3}, {3, 5, 7, 3}, {1, 8, 1, 3}}) {
    const int rows = own.rows;
    const int wide = own.streams * own.hidden;
    StreamGates gates = {own.streams, own.parts};
    const int count = gates.count();
    SCOPED_TRACE(fmt::format("{} streams of {}, with {} gates", own.streams, own.hidden, count));
    gates = {own.streams,
             own.parts,
             Floats(rows, static_cast<int>(RoundUp(count, 8))),
             Floats(1, own.parts),
             Floats(1, count),
             BlankFloats(rows, 1),
             BlankFloats(rows, count)};
    const ReadStreamsArgs read = {gates, Exact(device(), rows, wide), kEpsilon,
                                  BlankFloats(rows, own.hidden)};
    const WriteStreamsArgs write = {gates, Operand(rows, own.hidden), read.streams,
                                    BlankOperand(rows, wide)};
    const WriteStreamsBackwardArgs unwrite = {gates,
                                              write.branch,
                                              BlankOperand(rows, wide),
                                              Floats(rows, wide),
                                              BlankFloats(rows, own.hidden),
                                              BlankFloats(rows, count + own.parts)};
    const ReadStreamsBackwardArgs unread = {gates,
                                            unwrite.kept,
                                            Floats(rows, own.hidden),
                                            unwrite.d_gates,
                                            BlankOperand(rows, gates.logits.cols),
                                            unwrite.d_streams};
    const auto last = [&](const Tensor& tensor) {
      return RowOf(device(), tensor, tensor.rows - 1);
    };
    Connection row = {gates,
                      last(read.streams),
                      last(gates.logits),
                      last(gates.scales),
                      last(gates.biases),
                      last(write.branch)};
    const Doubles d_written = last(unwrite.d_streams);
    const Doubles d_read = last(unread.d_out);
    device()->Convert(unwrite.kept, read.streams);
    device()->ReadStreams(read);
    device()->WriteStreams(write);
    device()->WriteStreamsBackward(unwrite);
    device()->ReadStreamsBackward(unread);

    row.Run();
    ExpectNear("read", last(read.out), row.read);
    ExpectNear("written", last(write.streams), row.written);
    Expect("operand", write.operand, device().Read(write.streams));
    const auto loss = [&] {
      row.Run();
      return Dot(row.read, d_read) + Dot(row.written, d_written);
    };
    ExpectNear("d_streams", last(unread.d_streams), Slopes(row.streams, loss));
    ExpectNear("d_branch", last(unwrite.d_branch), Slopes(row.branch, loss));
    ExpectNear("d_logits", last(unread.d_logits), Slopes(row.logits, loss), GetParam());
    ExpectNear("d_biases", last(unread.d_gates.Cols(0, count)), Slopes(row.biases, loss));
    ExpectNear("d_scales", last(unread.d_gates.Cols(count, own.parts)), Slopes(row.scales, loss));
  }
}

TEST_P(OperationTest, SourcesAreMixedByTheirScoresInBothPasses) {
  struct Case {
    int rows, hidden, count;
  };
  for (const Case own : {Case{11, 16, 1}, {9, 37, 19}, {2, 530, 3}}) {
    const int rows = own.rows;
    const int hidden = own.hidden;
    SCOPED_TRACE(fmt::format("{} sources of {}", own.count, hidden));
    const auto planes = [&](const Tensor& all) {
      return Planes{all.Rows(0, rows), int64_t{rows + 1} * hidden};
    };
    const MixSourcesArgs mix = {planes(Exact(device(), own.count * (rows + 1), hidden)),
                                own.count,
                                device().Random(kF32, 1, hidden, 1 / std::sqrt(hidden)),
                                Floats(1, hidden),
                                kEpsilon,
                                BlankFloats(rows, 2 * own.count + 1),
                                BlankOperand(rows, hidden),
                                BlankFloats(rows, hidden)};
    const MixSourcesBackwardArgs unmix = {mix, Floats(rows, hidden),
                                          planes(Floats(own.count * (rows + 1), hidden)),
                                          BlankOperand(rows, hidden), BlankOperand(rows, hidden)};
    const auto last = [&](const Tensor& tensor) {
      return RowOf(device(), tensor, tensor.rows - 1);
    };
    std::vector<Doubles> sources;
    std::vector<Doubles> before;
    for (int j = 0; j < own.count; ++j) {
      sources.push_back(last(mix.sources[j]));
      before.push_back(last(unmix.d_sources[j]));
    }
    device()->MixSources(mix);
    // The backward pass must take the last source from its copy.
    device()->Fill(mix.sources[own.count - 1].data, 0xFF, mix.out.bytes());
    device()->MixSourcesBackward(unmix);

    Doubles query = last(mix.query);
    Doubles gain = last(mix.gain);
    const auto mixed = [&] {
      Doubles out(hidden);
      double sum = 0;
      for (const Doubles& source : sources) {
        double dot = 0;
        for (int i = 0; i < hidden; ++i) dot += query[i] * gain[i] * source[i];
        const double weight = std::exp(dot * InverseRms(source));
        for (int i = 0; i < hidden; ++i) out[i] += weight * source[i];
        sum += weight;
      }
      for (double& value : out) value /= sum;
      return out;
    };
    ExpectNear("out", last(mix.out), mixed());
    const Doubles d_out = last(unmix.d_out);
    const auto loss = [&] { return Dot(mixed(), d_out); };
    for (int j = 0; j < own.count; ++j) {
      Doubles expected = Slopes(sources[j], loss);
      for (int i = 0; i < hidden; ++i) expected[i] += before[j][i];
      ExpectNear("d_source", last(unmix.d_sources[j]), expected);
    }
    ExpectNear("d_query", last(unmix.d_query_rows), Slopes(query, loss), GetParam());
    ExpectNear("d_gain", last(unmix.d_gain_rows), Slopes(gain, loss), GetParam());
  }
}

}  // namespace
}  // namespace deeppipe::suite
