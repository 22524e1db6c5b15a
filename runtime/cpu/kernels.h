// The CPU's operations other than matrix products. Each picks its instruction set at run time.
#pragma once

#include <cstdint>

#include "runtime/backend.h"
#include "runtime/cpu/crew.h"
#include "runtime/cpu/thread_pool.h"
#include "runtime/operations.h"

namespace deeppipe::cpu {

class Gemm;

void Attention(const AttentionArgs& args, Crew& crew);
void AttentionBackward(const AttentionBackwardArgs& args, Crew& crew);
void JoinKeys(const JoinKeysArgs& args, ThreadPool& pool);
void Rotate(const RotateArgs& args, ThreadPool& pool);
void SwiGlu(const SwiGluArgs& args, ThreadPool& pool);
void AddNorm(const AddNormArgs& args, ThreadPool& pool);
// `partial_sums` holds AddNormPartialSums(extents) floats.
void AddNormBackward(const AddNormBackwardArgs& args, float* partial_sums, ThreadPool& pool);
void ApplyGain(const ApplyGainArgs& args, ThreadPool& pool);
void ReadStreams(const ReadStreamsArgs& args, ThreadPool& pool);
void WriteStreams(const WriteStreamsArgs& args, ThreadPool& pool);
void WriteStreamsBackward(const WriteStreamsBackwardArgs& args, ThreadPool& pool);
void ReadStreamsBackward(const ReadStreamsBackwardArgs& args, ThreadPool& pool);
void MixSources(const MixSourcesArgs& args, ThreadPool& pool);
void MixSourcesBackward(const MixSourcesBackwardArgs& args, ThreadPool& pool);
void Embed(const EmbedArgs& args, ThreadPool& pool);
void EmbedBackward(const EmbedBackwardArgs& args, ThreadPool& pool);
void Exponentiate(const ExponentiateArgs& args, ThreadPool& pool);
void CrossEntropy(const CrossEntropyArgs& args, ThreadPool& pool);
void TopTokens(const TopTokensArgs& args, ThreadPool& pool);
void SumSquares(const SumSquaresArgs& args, ThreadPool& pool);
void AdamW(const AdamWArgs& args, ThreadPool& pool);
void Muon(const MuonArgs& args, Gemm& gemm, ThreadPool& pool);
void AddInOrder(const AddInOrderArgs& args, ThreadPool& pool);
void Convert(const Tensor& to, const Tensor& from, ThreadPool& pool);
void Add(float* sum, const float* addend, int64_t count, ThreadPool& pool);
// Adds the sum of the operand's rows into the fp32 row `sum`, if that is given.
void AddRows(const Tensor& operand, const Tensor& sum, ThreadPool& pool);

// The bytes of scratch that each thread needs.
int64_t AttentionScratchBytes(const Extents& extents);
int64_t AddNormScratchBytes(const Extents& extents);
int64_t EmbedScratchBytes(const Extents& extents);
int64_t CrossEntropyScratchBytes(const Extents& extents);

int64_t AddNormPartialSums(const Extents& extents);

}  // namespace deeppipe::cpu
