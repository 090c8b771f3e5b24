#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>
#include <stdexcept>

#include "policy.h"

namespace {

std::string contents(const std::string &path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("Cannot read " + path + ". Give RUN/checkpoints/step-N.");
  return (std::ostringstream() << file.rdbuf()).str();
}

// A safetensors file is the length of a JSON header, that header, and then the data.
template <typename T>
std::vector<T> tensor(const std::string &file, const std::string &name) {
  uint64_t length = 0;
  file.copy(reinterpret_cast<char *>(&length), sizeof length);
  const auto header = nlohmann::json::parse(file.substr(sizeof length, length));
  if (!header.contains(name)) return {};
  const std::array<size_t, 2> span = header[name].at("data_offsets");
  const auto bytes = file.substr(sizeof length + length + span[0], span[1] - span[0]);
  std::vector<T> values(bytes.size() / sizeof(T));
  std::memcpy(values.data(), bytes.data(), values.size() * sizeof(T));
  return values;
}

}  // namespace

Policy read_policy(const std::string &checkpoint) {
  const auto dense = nlohmann::json::parse(contents(checkpoint + "/checkpoint.json"))["dense_policy"];
  if (dense.is_null())
    throw std::runtime_error("This policy is more than dense layers on one Box. Export it to ONNX.");
  const auto file = contents(checkpoint + "/policy.safetensors");
  Policy policy{{}, tensor<float>(file, "parameters"), dense.at("scale"), tensor<double>(file, "observation_moments")};
  int inputs = dense.at("inputs");
  int offset = 0;
  for (const auto &layer : dense.at("layers")) {
    const int units = layer.at("units");
    const bool bias = layer.at("bias");
    const std::string name = layer.at("activation");
    policy.layers.push_back({inputs, units, offset, bias, name == "tanh" ? kTanh : name == "relu" ? kRelu : kLinear});
    offset += (inputs + bias) * units;
    inputs = units;
  }
  if (policy.parameters.size() < static_cast<size_t>(offset))
    throw std::runtime_error("The checkpoint has too few parameters. Copy it again.");
  return policy;
}
