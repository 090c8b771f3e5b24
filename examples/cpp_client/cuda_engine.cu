#include <memory>
#include <stdexcept>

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

constexpr int kBlock = 64;

// Each thread computes one unit of a dense layer.
__global__ void dense(Layer layer, const float *parameters, const float *x, float *y) {
  const int unit = blockIdx.x * kBlock + threadIdx.x;
  if (unit >= layer.units) return;
  const float *column = parameters + layer.offset + unit;
  float sum = layer.bias ? column[layer.inputs * layer.units] : 0.0f;
  for (int i = 0; i < layer.inputs; i++) sum += x[i] * column[i * layer.units];
  y[unit] = layer.activation == kTanh ? tanhf(sum) : layer.activation == kRelu && sum < 0 ? 0 : sum;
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
      dense<<<(layers[n].units + kBlock - 1) / kBlock, kBlock>>>(
          layers[n], weights.get(), activations[n].get(), activations[n + 1].get());
      check(cudaGetLastError());
    }
    std::vector<float> y(layers.back().units);
    check(cudaMemcpy(y.data(), activations.back().get(), y.size() * sizeof(float), cudaMemcpyDeviceToHost));
    return y;
  };
}
