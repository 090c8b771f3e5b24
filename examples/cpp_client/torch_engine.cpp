#include <ATen/ops/from_blob.h>

#include "policy.h"

Engine torch_engine(Policy &policy) {
  return [&policy](std::vector<float> &observation) {
    auto x = at::from_blob(observation.data(), {1, policy.layers[0].inputs});
    for (const auto &layer : policy.layers) {
      float *weight = policy.parameters.data() + layer.offset;
      x = x.mm(at::from_blob(weight, {layer.inputs, layer.units}));
      if (layer.bias) x.add_(at::from_blob(weight + layer.inputs * layer.units, {layer.units}));
      if (layer.activation != kLinear) x = layer.activation == kTanh ? x.tanh() : x.relu();
    }
    const auto *outputs = static_cast<const float *>(x.const_data_ptr());
    return std::vector<float>(outputs, outputs + x.numel());
  };
}
