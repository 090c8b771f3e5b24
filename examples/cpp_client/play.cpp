// Plays one episode against an env server, at random or with a checkpoint's dense policy.
#include <algorithm>
#include <cmath>
#include <iostream>
#include <optional>

#include "client.h"
#include "policy.h"

namespace {

struct TimedEngine {
  std::string name;
  Engine engine;
  double seconds = 0;
};

template <typename T>
std::vector<float> floats(const zmq::message_t &frame) {
  std::vector<T> values(frame.size() / sizeof(T));
  std::memcpy(values.data(), frame.data(), values.size() * sizeof(T));
  return {values.begin(), values.end()};
}

// Converts an observation to floats, scaled and normalized as in training.
std::vector<float> preprocess(const zmq::message_t &frame, const std::string &dtype, const Policy &policy) {
  auto x = dtype == "<f4"   ? floats<float>(frame)
           : dtype == "<f8" ? floats<double>(frame)
           : dtype == "|u1" ? floats<uint8_t>(frame)
           : dtype == "|i1" ? floats<int8_t>(frame)
                            : std::vector<float>();
  const size_t size = policy.layers[0].inputs;
  if (x.size() != size)
    throw std::runtime_error("The policy takes " + std::to_string(size) + " floats or bytes. " +
                             "Start the server with the run's arguments and wrappers.");
  for (size_t n = 0; n < size; n++) {
    x[n] *= policy.scale;
    if (policy.moments.size() == 3 * size) {
      const double mean = policy.moments[size + n], variance = policy.moments[2 * size + n];
      x[n] = std::clamp((x[n] - mean) / std::sqrt(variance + 1e-8), -10.0, 10.0);
    }
  }
  return x;
}

std::vector<TimedEngine> engines_for(Policy &policy) {
  std::vector<TimedEngine> engines;
#ifdef WITH_TORCH
  engines.push_back({"libtorch", torch_engine(policy)});
#endif
#ifdef WITH_CUDA
  try {
    engines.push_back({"cuda", cuda_engine(policy)});
  } catch (const std::runtime_error &error) {
    std::cout << "cuda: not run (" << error.what() << ")\n";
  }
#endif
  if (engines.empty()) throw std::runtime_error("No engine can run the policy. Build with libtorch.");
  std::vector<float> blank(policy.layers[0].inputs);
  for (auto &timed : engines) timed.engine(blank);  // the first call sets things up
  return engines;
}

// Every engine is timed on every observation, and the last one's outputs are played.
std::vector<float> infer(std::vector<TimedEngine> &engines, std::vector<float> x) {
  std::vector<float> outputs;
  for (auto &timed : engines) {
    const auto started = std::chrono::steady_clock::now();
    outputs = timed.engine(x);
    timed.seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
  }
  return outputs;
}

void play(const std::string &address, std::optional<Policy> policy) {
  auto engines = policy ? engines_for(*policy) : std::vector<TimedEngine>();
  Client client(address.find("://") == std::string::npos ? "tcp://" + address : address);
  auto actions = client.description.at("action_space").as<Fields>();
  const auto kind = actions.at("type").as<std::string>(), dtype = actions.at("dtype").as<std::string>();
  auto shape = actions.at("shape").as<std::vector<int64_t>>();
  const bool discrete = kind == "Discrete" && dtype == "<i8";
  if (!discrete && !(kind == "MultiBinary" && shape.size() == 1))
    throw std::runtime_error("This client takes only Discrete and MultiBinary actions.");
  const size_t choices = discrete ? actions.at("n").as<size_t>() : shape[0];
  shape.insert(shape.begin(), 1);

  std::mt19937 rng(0);
  auto reply = client.reset(0);
  for (int steps = 1;; steps++) {
    std::vector<float> outputs(choices);
    for (auto &output : outputs) output = std::normal_distribution<float>()(rng);
    if (policy) {
      const auto observation_dtype = client.description.at("observation_space").as<Fields>().at("dtype").as<std::string>();
      outputs = infer(engines, preprocess(reply.arrays.at("observation.0"), observation_dtype, *policy));
    }
    std::string action;
    if (discrete) {
      const int64_t best = std::ranges::max_element(outputs) - outputs.begin() + actions.at("start").as<int64_t>();
      action.assign(reinterpret_cast<const char *>(&best), sizeof best);
    } else {
      for (float output : outputs) action.push_back(output > 0);
    }
    reply = client.step(dtype, shape, action);
    const auto episodes = reply.fields.at("episodes").as<std::vector<std::tuple<int, double, int>>>();
    if (episodes.empty()) continue;
    std::cout << "return " << std::get<1>(episodes[0]) << " in " << steps << " steps\n";
    for (const auto &timed : engines) std::cout << timed.name << ": " << 1e6 * timed.seconds / steps << " us a step\n";
    return client.release();
  }
}

}  // namespace

int main(int count, char **words) {
  if (count < 2 || count > 3 || words[1][0] == '-') {
    std::cerr << "usage: play ADDRESS [RUN/checkpoints/step-N]\n";
    return 2;
  }
  try {
    play(words[1], count == 3 ? std::optional(read_policy(words[2])) : std::nullopt);
  } catch (const std::exception &error) {
    std::cerr << "error: " << error.what() << "\n";
    return 1;
  }
}
