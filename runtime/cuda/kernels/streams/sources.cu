// Mixes a token's sources by a softmax over them. Forward it reads each source once, and backward
// twice.
#include "runtime/cuda/kernels/teams.cuh"

namespace deeppipe::cuda {
namespace {

// A thread's columns of one row.
struct OwnColumns {
  __device__ __forceinline__ OwnColumns(const Tensor& shape, Teams teams)
      : row(static_cast<int>(blockIdx.x) * teams.per_block + teams.Own()), team(teams.size) {
#pragma unroll
    for (int g = 0; g < kOwnGroups; ++g) groups[g] = GroupAt(shape, row, teams.Col(g));
  }

  __device__ __forceinline__ Floats Key(const MixSourcesArgs& args, int g) const {
    Floats key = Load<float>(args.query, InRow(groups[g], 0));
    const Floats gain = Load<float>(args.gain, InRow(groups[g], 0));
#pragma unroll
    for (int i = 0; i < kGroup; ++i) key.at[i] *= gain.at[i];
    return key;
  }
  __device__ __forceinline__ float* In(const Planes& planes, int plane, int g) const {
    return planes.Row(plane, row) + groups[g].col;
  }

  int row;
  int team;
  Group groups[kOwnGroups];
};

struct MixArgs : MixSourcesArgs {
  Teams teams;
};

// The sums so far are scaled down whenever a larger score comes.
template <typename T>
__global__ void __launch_bounds__(kMaxTeam) MixSourcesKernel(MixArgs args) {
  const OwnColumns own(args.out, args.teams);
  const bool leads = own.groups[0].col == 0 && own.groups[0].count > 0;
  float* scores = At<float>(args.scores, own.row);
  Floats keys[kOwnGroups];
  Floats sums[kOwnGroups] = {};
#pragma unroll
  for (int g = 0; g < kOwnGroups; ++g) keys[g] = own.Key(args, g);
  float largest = -INFINITY;
  float denominator = 0;
  for (int j = 0; j < args.count; ++j) {
    Floats values[kOwnGroups];
    float squares = 0;
    float dot = 0;
#pragma unroll
    for (int g = 0; g < kOwnGroups; ++g) {
      values[g] = Load(own.In(args.sources, j, g), own.groups[g].count);
      if (j + 1 == args.count) Store<T>(args.last, own.groups[g], values[g]);
      squares += Dot(values[g], values[g]);
      dot += Dot(values[g], keys[g]);
    }
    squares = OverTeam(own.team, squares, Plus());
    const float inverse = 1 / sqrtf(squares / static_cast<float>(args.out.cols) + args.epsilon);
    const float score = inverse * OverTeam(own.team, dot, Plus());
    if (leads) scores[j] = score;
    if (leads) scores[args.count + j] = inverse;
    const float shrink = expf(largest - fmaxf(largest, score));
    largest = fmaxf(largest, score);
    const float weight = expf(score - largest);
    denominator = denominator * shrink + weight;
#pragma unroll
    for (int g = 0; g < kOwnGroups; ++g)
      sums[g] = AddScaled(Scaled(shrink, sums[g]), weight, values[g]);
  }
  if (leads) scores[args.scores.cols - 1] = largest + logf(denominator);
#pragma unroll
  for (int g = 0; g < kOwnGroups; ++g)
    Store<float>(args.out, own.groups[g], Scaled(1 / denominator, sums[g]));
}

struct MixBackwardArgs : MixSourcesBackwardArgs {
  Teams teams;
};

template <typename T>
__global__ void __launch_bounds__(kMaxTeam) MixSourcesBackwardKernel(MixBackwardArgs args) {
  const MixSourcesArgs& forward = args.forward;
  const OwnColumns own(args.d_out, args.teams);
  const auto score = [&](int place) {
    return own.row < args.d_out.rows ? *At<float>(forward.scores, own.row, place) : 0.0F;
  };
  const auto source = [&](int j, int g) {
    if (Given(forward.last) && j + 1 == forward.count) return Load<T>(forward.last, own.groups[g]);
    return Load(own.In(forward.sources, j, g), own.groups[g].count);
  };
  Floats d_out[kOwnGroups];
  Floats keys[kOwnGroups];
  Floats d_keys[kOwnGroups] = {};
#pragma unroll
  for (int g = 0; g < kOwnGroups; ++g) {
    d_out[g] = Load<float>(args.d_out, own.groups[g]);
    keys[g] = own.Key(forward, g);
  }
  const float log_sum = score(forward.scores.cols - 1);
  float mean = 0;
  for (int j = 0; j < forward.count; ++j) {
    const float weight = expf(score(j) - log_sum);
#pragma unroll
    for (int g = 0; g < kOwnGroups; ++g) mean += weight * Dot(source(j, g), d_out[g]);
  }
  mean = OverTeam(own.team, mean, Plus());
  for (int j = 0; j < forward.count; ++j) {
    Floats values[kOwnGroups];
    float dot = 0;
#pragma unroll
    for (int g = 0; g < kOwnGroups; ++g) dot += Dot(values[g] = source(j, g), d_out[g]);
    const float weight = expf(score(j) - log_sum);
    const float inverse = score(forward.count + j);
    const float d_dot = weight * (OverTeam(own.team, dot, Plus()) - mean) * inverse;
    const float of_source = -d_dot * score(j) * inverse / static_cast<float>(args.d_out.cols);
#pragma unroll
    for (int g = 0; g < kOwnGroups; ++g) {
      float* d_source = own.In(args.d_sources, j, g);
      Floats d = AddScaled(Load(d_source, own.groups[g].count), weight, d_out[g]);
      d = AddScaled(AddScaled(d, d_dot, keys[g]), of_source, values[g]);
      Store(d_source, own.groups[g].count, d);
      d_keys[g] = AddScaled(d_keys[g], d_dot, values[g]);
    }
  }
#pragma unroll
  for (int g = 0; g < kOwnGroups; ++g) {
    Floats d_query = Load<float>(forward.gain, InRow(own.groups[g], 0));
    Floats d_gain = Load<float>(forward.query, InRow(own.groups[g], 0));
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      d_query.at[i] *= d_keys[g].at[i];
      d_gain.at[i] *= d_keys[g].at[i];
    }
    Store<T>(args.d_query_rows, own.groups[g], d_query);
    Store<T>(args.d_gain_rows, own.groups[g], d_gain);
  }
}

}  // namespace

void MixSources(const Queue& queue, const MixSourcesArgs& args) {
  const Teams teams = TeamsFor(args.out.cols);
  Launch(queue, IsBf16(args.last) ? MixSourcesKernel<Bf16> : MixSourcesKernel<float>,
         GridOfTeams(teams, args.out.rows), MixArgs{args, teams});
}

void MixSourcesBackward(const Queue& queue, const MixSourcesBackwardArgs& args) {
  const Teams teams = TeamsFor(args.d_out.cols);
  Launch(
      queue,
      IsBf16(args.d_query_rows) ? MixSourcesBackwardKernel<Bf16> : MixSourcesBackwardKernel<float>,
      GridOfTeams(teams, args.d_out.rows), MixBackwardArgs{args, teams});
}

}  // namespace deeppipe::cuda
