#include <memory>
#include <stdexcept>

#include "kernels.cl"  // the same that Rollcast's own CUDA and OpenCL backends compile
#include "policy.h"

namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

std::shared_ptr<float> on_device(size_t count) {
  float *pointer = nullptr;
  check(cudaMalloc(&pointer, count * sizeof(float)));
  return {pointer, cudaFree};
}

}  // namespace

Engine cuda_engine(const Policy &policy) {
  const auto weights = on_device(policy.parameters.size());
  const size_t bytes = policy.parameters.size() * sizeof(float);
  check(cudaMemcpy(weights.get(), policy.parameters.data(), bytes, cudaMemcpyHostToDevice));
  std::vector<std::shared_ptr<float>> activations{on_device(policy.layers[0].inputs)};
  for (const auto &layer : policy.layers) activations.push_back(on_device(layer.units));

  return [layers = policy.layers, weights, activations](std::vector<float> &x) {
    check(cudaMemcpy(activations[0].get(), x.data(), x.size() * sizeof(float), cudaMemcpyHostToDevice));
    for (size_t n = 0; n < layers.size(); n++) {
      const auto [inputs, units, offset, bias, activation] = layers[n];
      product<<<dim3(1, (units + TILE - 1) / TILE), dim3(LANES, LANES)>>>(
          activations[n].get(), inputs, 1, weights.get(), offset, units, 1, bias, activation,
          activations[n + 1].get(), 0, 1, units, inputs);
      check(cudaGetLastError());
    }
    std::vector<float> y(layers.back().units);
    check(cudaMemcpy(y.data(), activations.back().get(), y.size() * sizeof(float), cudaMemcpyDeviceToHost));
    return y;
  };
}
