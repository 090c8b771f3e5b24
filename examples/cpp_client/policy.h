// A dense policy from a checkpoint, and the engines that can run it.
#pragma once

#include <functional>
#include <string>
#include <vector>

enum Activation { kLinear, kTanh, kRelu };

struct Layer {
  int inputs;
  int units;
  int offset;  // where its [inputs, units] weights start in the parameters; any bias follows them
  bool bias;
  Activation activation;
};

struct Policy {
  std::vector<Layer> layers;
  std::vector<float> parameters;
  float scale;
  std::vector<double> moments;  // the observation normalizer's counts, means and variances, or empty
};

Policy read_policy(const std::string &checkpoint);

// An engine maps one preprocessed observation to the last layer's outputs.
using Engine = std::function<std::vector<float>(std::vector<float> &)>;
Engine torch_engine(Policy &policy);
Engine cuda_engine(const Policy &policy);  // it throws if there is no GPU
