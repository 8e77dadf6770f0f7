// The two ends of a mixture of experts: choosing each row's experts, and adding up their results.
#pragma once

#include "rowwise.h"

namespace tectum {
namespace {

// An insertion sort that keeps only its first k. Of equal logits the first wins, and NaN displaces
// nothing, so the ids are distinct whatever the logits are.
inline void find_top_k(const float* logits, Index experts, Index top_k, std::int32_t* ids) {
  for (Index expert = 0; expert < experts; ++expert) {
    Index place = min(expert, top_k);
    for (; place > 0 && logits[expert] > logits[ids[place - 1]]; --place) {
      if (place < top_k) ids[place] = ids[place - 1];
    }
    if (place < top_k) ids[place] = expert;
  }
}

inline void route(const RouteArgs& args) {
  const Index experts = args.logits.cols, top_k = args.expert_ids.cols;
  for_each_row(args.logits.rows, [&](Index row) {
    const float* logits = args.logits.row(row);
    std::int32_t* ids = args.expert_ids.row(row);
    float* weights = args.weights.row(row);
    find_top_k(logits, experts, top_k, ids);

    const auto unnormalized = [&](Vec x) { return exp2<float>((x - logits[ids[0]]) * kLog2E); };
    // The whole softmax is taken even to renormalize, so that a NaN anywhere reaches the weights.
    Vec totals = {};
    for (Index i = 0; i < experts; i += kLanes) {
      const Vec terms = unnormalized(load(logits + i, experts - i));
      totals += lane_numbers() < int(experts - i) ? terms : Vec{};
    }
    const float total = reduce_sum(totals);
    float chosen = 0;
    for (Index i = 0; i < top_k; ++i) {
      weights[i] = unnormalized(splat(logits[ids[i]]))[0] / total;
      chosen += weights[i];
    }
    if (!args.renormalize) return;
    for (Index i = 0; i < top_k; ++i) weights[i] /= chosen;
  });
}

inline void scale_routing(const RoutingScaleArgs& args) {
  for (Index row = 0; row < args.weights.rows; ++row) {
    for (Index k = 0; k < args.weights.cols; ++k) {
      args.weights.row(row)[k] *= args.expert_scales.data[args.expert_ids.row(row)[k]];
    }
  }
}

// A row's experts are added in the order of its routing, which no other row can change.
inline void sum_experts(const ExpertSumArgs& args) {
  const Index top_k = args.weights.cols, width = args.residual.cols;
  for_each_row(args.residual.rows, [&](Index row) {
    float* residual = args.residual.row(row);
    for (Index i = 0; i < width; i += kLanes) {
      Vec sum = {};
      for (Index k = 0; k < top_k; ++k) {
        const Vec result = load(args.pairs.row(row * top_k + k) + i, width - i);
        sum = multiply_add(splat(args.weights.row(row)[k]), result, sum);
      }
      store(residual + i, load(residual + i, width - i) + sum, width - i);
    }
  });
}

}  // namespace
}  // namespace tectum
