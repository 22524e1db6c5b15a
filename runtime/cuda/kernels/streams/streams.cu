// Reads and writes several streams through their gates, in both passes. A warp takes a row, whose
// second reading comes from cache.
#include "runtime/cuda/kernels/streams/stream_gates.cuh"

namespace deeppipe::cuda {
namespace {

constexpr int kStreamRowsInBlock = kBlock / kWarp;
constexpr int kUsualStreams = 4;
// On a multiprocessor. More streams need all the registers that a thread can have.
template <int kMost>
constexpr int kLeastBlocks = kMost > kUsualStreams ? 1 : 2;

// A warp past the last row has no columns.
struct WarpRow {
  __device__ __forceinline__ explicit WarpRow(const Tensor& narrow)
      : row(Min(static_cast<int>(blockIdx.x) * kStreamRowsInBlock + Warp(), narrow.rows - 1)),
        hidden(static_cast<int>(blockIdx.x) * kStreamRowsInBlock + Warp() < narrow.rows
                   ? narrow.cols
                   : 0) {}

  template <typename Body>
  __device__ __forceinline__ void ForGroups(Body body) const {
    for (int col = Lane() * kGroup; col < hidden; col += kWarp * kGroup) {
      body(Group{row, col, Min(hidden - col, kGroup)});
    }
  }

  int row;
  int hidden;
};

// It is empty for a stream past the last.
__device__ __forceinline__ Group InStream(Group group, int stream, int streams, int hidden) {
  return {group.row, group.col + stream * hidden, stream < streams ? group.count : 0};
}

__device__ __forceinline__ float GateAt(const StreamGates& gates, int row, int place, bool exists) {
  return exists ? *At<float>(gates.values, row, place) : 0.0F;
}

template <int kMost>
__global__ void __launch_bounds__(kBlock, kLeastBlocks<kMost>)
    ReadStreamsKernel(ReadStreamsArgs args) {
  const StreamGates& gates = args.gates;
  const WarpRow own(args.out);
  const int n = gates.streams;
  float read = 1;
  if (gates.parts > 0) {
    float squares = 0;
    own.ForGroups([&](Group group) {
#pragma unroll
      for (int i = 0; i < kMost; ++i) {
        const Floats values = Load<float>(args.streams, InStream(group, i, n, own.hidden));
        squares += Dot(values, values);
      }
    });
    squares = OverLanes(kWarp, squares, Plus());
    const float inverse = 1 / sqrtf(squares / static_cast<float>(args.streams.cols) + args.epsilon);
    WarpGates<kMost> lane(gates, own.row, inverse);
    read = lane.Sigmoid(0) + kGateFloor;
    if (gates.mixes()) lane.Balance(nullptr);
    if (own.hidden > 0 && Lane() < n) {
      float* values = At<float>(gates.values, own.row);
      if (Lane() == 0) *At<float>(gates.inverse_rms, own.row) = inverse;
      values[lane.Gate(0)] = read;
      if (gates.parts > 1) values[lane.Gate(1)] = 2 * lane.Sigmoid(1);
#pragma unroll
      for (int i = 0; i < kMost; ++i) {
        if (gates.mixes() && i < n) values[gates.Mix(Lane(), i)] = lane.mix[i];
      }
    }
  }
  float reads[kMost];
#pragma unroll
  for (int i = 0; i < kMost; ++i) reads[i] = __shfl_sync(kAllLanes, read, i);
  own.ForGroups([&](Group group) {
    Floats sum = {};
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      sum = AddScaled(sum, reads[i], Load<float>(args.streams, InStream(group, i, n, own.hidden)));
    }
    Store<float>(args.out, group, sum);
  });
}

template <int kMost, typename T>
__global__ void __launch_bounds__(kBlock, kLeastBlocks<kMost>)
    WriteStreamsKernel(WriteStreamsArgs args) {
  const StreamGates& gates = args.gates;
  const Group group = OwnGroup(args.branch);
  if (group.count <= 0) return;
  const int n = gates.streams;
  const Floats added = Load<T>(args.branch, group);
  Floats before[kMost];
#pragma unroll
  for (int i = 0; i < kMost; ++i)
    before[i] = Load<float>(args.streams, InStream(group, i, n, args.branch.cols));
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    Floats value = Scaled(GateAt(gates, group.row, n + i, i < n), added);
    if (gates.mixes()) {
#pragma unroll
      for (int j = 0; j < kMost; ++j) {
        value =
            AddScaled(value, GateAt(gates, group.row, gates.Mix(j, i), i < n && j < n), before[j]);
      }
    } else {
      value += before[i];
    }
    Store<float>(args.streams, InStream(group, i, n, args.branch.cols), value);
    Store<T>(args.operand, InStream(group, i, n, args.branch.cols), value);
  }
}

template <int kMost, typename T>
__global__ void __launch_bounds__(kBlock, kLeastBlocks<kMost>)
    WriteStreamsBackwardKernel(WriteStreamsBackwardArgs args) {
  const StreamGates& gates = args.gates;
  const WarpRow own(args.branch);
  const int n = gates.streams;
  // The gates that write, and then each row of the mix.
  float d_gates[1 + kMost][kMost] = {};
  own.ForGroups([&](Group group) {
    const Floats added = Load<T>(args.branch, group);
    Floats after[kMost];
    Floats d_branch = {};
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      after[i] = Load<float>(args.d_streams, InStream(group, i, n, own.hidden));
      d_gates[0][i] += Dot(after[i], added);
      d_branch = AddScaled(d_branch, GateAt(gates, own.row, n + i, i < n), after[i]);
    }
    Store<float>(args.d_branch, group, d_branch);
    if (!gates.mixes()) return;
#pragma unroll
    for (int j = 0; j < kMost; ++j) {
      const Floats kept = Load<T>(args.kept, InStream(group, j, n, own.hidden));
      Floats d = {};
#pragma unroll
      for (int i = 0; i < kMost; ++i) {
        d_gates[1 + j][i] += Dot(after[i], kept);
        d = AddScaled(d, GateAt(gates, own.row, gates.Mix(j, i), i < n && j < n), after[i]);
      }
      Store<float>(args.d_streams, InStream(group, j, n, own.hidden), d);
    }
  });
#pragma unroll
  for (int line = 0; line <= kMost; ++line) {
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      if (i >= n || line > (gates.mixes() ? n : 0)) continue;
      const float sum = OverLanes(kWarp, d_gates[line][i], Plus());
      if (own.hidden > 0 && Lane() == 0)
        *At<float>(args.d_gates, own.row, (1 + line) * n + i) = sum;
    }
  }
}

__device__ __forceinline__ void Put(float value, float* to) { *to = value; }
__device__ __forceinline__ void Put(float value, Bf16* to) {
  to->bits = static_cast<uint16_t>(PackBf16(value, 0));
}

// Writes the row of `d_gates` and of `d_logits`, and returns the gradient of the inverse RMS.
template <int kMost, typename T>
__device__ __forceinline__ float GatesBackward(const ReadStreamsBackwardArgs& args,
                                               const WarpRow& own, float inverse, float d_read) {
  const StreamGates& gates = args.gates;
  WarpGates<kMost> lane(gates, own.row, inverse);
  float* d_gates = At<float>(args.d_gates, own.row);
  T* d_logits = At<T>(args.d_logits, own.row);
  // Only these lanes touch the two rows, and each its own gates.
  const bool active = own.hidden > 0 && Lane() < gates.streams;
  float d_inverse = 0;
  const auto finish_gate = [&](int part, int gate, float d) {
    if (!active) return 0.0F;
    d_gates[gate] = d;
    Put(d * *At<float>(gates.scales, 0, part) * inverse, d_logits + gate);
    return d * lane.Logit(gate);
  };
  const auto finish_part = [&](int part, float dot) {
    dot = OverLanes(kWarp, dot, Plus());
    if (active && Lane() == 0) d_gates[gates.count() + part] = dot * inverse;
    d_inverse += dot * *At<float>(gates.scales, 0, part);
  };
  for (int part = 0; part < Min(gates.parts, 2); ++part) {
    const float d = part == 0 ? d_read : active ? 2 * d_gates[lane.Gate(1)] : 0.0F;
    const float gate = lane.Sigmoid(part);
    finish_part(part, finish_gate(part, lane.Gate(part), d * gate * (1 - gate)));
  }
  if (gates.mixes()) {
    float* sums = SharedMemory<float>() + Warp() * kSinkhornSteps * kMost;
    lane.Balance(sums);
    float d[kMost];
#pragma unroll
    for (int i = 0; i < kMost; ++i)
      d[i] = active && lane.Has(i) ? d_gates[gates.Mix(Lane(), i)] : 0.0F;
    lane.BalanceBackward(sums, d);
    float dot = 0;
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      if (lane.Has(i)) dot += finish_gate(2, gates.Mix(Lane(), i), d[i]);
    }
    finish_part(2, dot);
  }
  const int padding = gates.count() + Lane();
  if (own.hidden > 0 && padding < args.d_logits.cols) Put(0, d_logits + padding);
  return d_inverse;
}

template <int kMost, typename T>
__global__ void __launch_bounds__(kBlock, kLeastBlocks<kMost>)
    ReadStreamsBackwardKernel(ReadStreamsBackwardArgs args) {
  const WarpRow own(args.d_out);
  const int n = args.gates.streams;
  float d_reads[kMost] = {};
  own.ForGroups([&](Group group) {
    const Floats d_out = Load<float>(args.d_out, group);
#pragma unroll
    for (int i = 0; i < kMost; ++i)
      d_reads[i] += Dot(d_out, Load<T>(args.kept, InStream(group, i, n, own.hidden)));
  });
  float d_read = 0;
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    const float sum = OverLanes(kWarp, d_reads[i], Plus());
    if (i == Lane()) d_read = sum;
  }
  const float inverse = *At<float>(args.gates.inverse_rms, own.row);
  const float through_rms = -GatesBackward<kMost, T>(args, own, inverse, d_read) * inverse *
                            inverse * inverse / static_cast<float>(args.kept.cols);
  own.ForGroups([&](Group group) {
    const Floats d_out = Load<float>(args.d_out, group);
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      const Group place = InStream(group, i, n, own.hidden);
      const Floats d =
          AddScaled(Load<float>(args.d_streams, place), through_rms, Load<T>(args.kept, place));
      Store<float>(args.d_streams, place,
                   AddScaled(d, GateAt(args.gates, own.row, i, i < n), d_out));
    }
  });
}

Grid WarpForEachRow(const Tensor& tensor) {
  return {.blocks = Blocks(CeilDiv(tensor.rows, kStreamRowsInBlock)),
          .shared_bytes = sizeof(float) * kStreamRowsInBlock * kSinkhornSteps * kMaxStreams};
}

// Calls launch(most, operand), whose arguments only give types.
template <typename LaunchAs>
void ChooseStreamKernel(const StreamGates& gates, const Tensor& operand, LaunchAs launch) {
  const auto with = [&](auto most) { IsBf16(operand) ? launch(most, Bf16()) : launch(most, 0.0F); };
  gates.streams <= kUsualStreams ? with(std::integral_constant<int, kUsualStreams>())
                                 : with(std::integral_constant<int, kMaxStreams>());
}

}  // namespace

void ReadStreams(const Queue& queue, const ReadStreamsArgs& args) {
  const bool few = args.gates.streams <= kUsualStreams;
  Launch(queue, few ? ReadStreamsKernel<kUsualStreams> : ReadStreamsKernel<kMaxStreams>,
         WarpForEachRow(args.out), args);
}

void WriteStreams(const Queue& queue, const WriteStreamsArgs& args) {
  ChooseStreamKernel(args.gates, args.branch, [&](auto most, auto operand) {
    Launch(queue, WriteStreamsKernel<decltype(most)::value, decltype(operand)>,
           GridOver(args.branch), args);
  });
}

void WriteStreamsBackward(const Queue& queue, const WriteStreamsBackwardArgs& args) {
  ChooseStreamKernel(args.gates, args.branch, [&](auto most, auto operand) {
    Launch(queue, WriteStreamsBackwardKernel<decltype(most)::value, decltype(operand)>,
           WarpForEachRow(args.branch), args);
  });
}

void ReadStreamsBackward(const Queue& queue, const ReadStreamsBackwardArgs& args) {
  ChooseStreamKernel(args.gates, args.kept, [&](auto most, auto operand) {
    Launch(queue, ReadStreamsBackwardKernel<decltype(most)::value, decltype(operand)>,
           WarpForEachRow(args.kept), args);
  });
}

}  // namespace deeppipe::cuda
