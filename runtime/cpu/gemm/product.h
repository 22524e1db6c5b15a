// Describes a matrix product and its epilogue, such as a bias and an activation. It declares our
// own kernels for the product and for the epilogue.
#pragma once

#include <cstdint>

#include "runtime/arena.h"
#include "runtime/cpu/lookahead.h"
#include "runtime/operations.h"
#include "runtime/tensor.h"

namespace deeppipe::cpu {

// One factor, as it is stored.
struct Matrix {
  Tensor stored;
  bool transposed = false;

  int rows() const { return transposed ? stored.cols : stored.rows; }
  int cols() const { return transposed ? stored.rows : stored.cols; }
  Matrix Rows(int first, int count) const {
    return {transposed ? stored.Cols(first, count) : stored.Rows(first, count), transposed};
  }
  Matrix Cols(int first, int count) const {
    return {transposed ? stored.Rows(first, count) : stored.Cols(first, count), transposed};
  }
};

// c = activation(a b + bias), or c = (a b) * activation'(kept), or c += a b.
struct Product {
  Matrix a;
  Matrix b;
  Tensor c;
  bool accumulate = false;
  Tensor bias;
  Activation activation = Activation::kNone;
  Tensor pre_activation;
  Tensor kept;

  // Whether c receives the fp32 sums as they are.
  bool IsPlain() const {
    return c.dtype == DType::kF32 && !bias && activation == Activation::kNone;
  }

  // The part that computes some rows, or some columns, of c.
  Product Rows(int first, int count) const {
    return {a.Rows(first, count),
            b,
            c.Rows(first, count),
            accumulate,
            bias,
            activation,
            pre_activation.Rows(first, count),
            kept.Rows(first, count)};
  }
  Product Cols(int first, int count) const {
    return {a,
            b.Cols(first, count),
            c.Cols(first, count),
            accumulate,
            bias.Cols(first, count),
            activation,
            pre_activation.Cols(first, count),
            kept.Cols(first, count)};
  }
};

// Where Multiply packs the factors.
struct PackingSpace {
  explicit PackingSpace(Arena& arena);

  float* a;
  float* b;
};

// Whether Multiply can compute all of `product`. It can compute any plain one.
bool IsFusable(const Product& product);

// An element's bits do not depend on which other rows and columns are computed with it.
void Multiply(const Product& product, const PackingSpace& space, Lookahead& lookahead);

// Completes a product that is not plain, given a b in fp32.
void Finish(const Product& product, const Tensor& sums);

}  // namespace deeppipe::cpu
