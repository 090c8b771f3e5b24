// A client for one environment of an env server, written from docs/protocol.md.
// It uses no key, so the server must be on loopback or ipc, and must be this user's.
#pragma once

#include <arpa/inet.h>
#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <map>
#include <msgpack.hpp>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>
#include <zmq_addon.hpp>

using Fields = std::map<std::string, msgpack::object>;
using Spec = std::tuple<std::string, std::string, std::vector<int64_t>>;  // name, dtype, shape

struct Reply {
  msgpack::object_handle header;
  Fields fields;
  std::map<std::string, zmq::message_t> arrays;
};

// Whether another user of this machine owns the socket's file or, on Linux, listens on the port.
inline bool is_another_users(const std::string &address) {
  auto is_other = [](unsigned uid) { return uid != geteuid() && uid != 0; };
  struct stat file;
  if (address.starts_with("ipc://")) return stat(address.c_str() + 6, &file) == 0 && is_other(file.st_uid);
  char name[16];
  unsigned port, row_host, row_port, state, uid;
  if (std::sscanf(address.c_str(), "tcp://%15[^:]:%u", name, &port) != 2) return false;
  in_addr_t host = inet_addr(std::strcmp(name, "localhost") ? name : "127.0.0.1");
  if (ntohl(host) >> 24 != 127) return false;
  std::ifstream table("/proc/net/tcp");
  for (std::string row; std::getline(table, row);) {
    if (std::sscanf(row.c_str(), "%*s %x:%x %*s %x %*s %*s %*s %u", &row_host, &row_port, &state, &uid) != 4) continue;
    bool is_listening = state == 10 && row_port == port && (row_host == host || row_host == INADDR_ANY);
    if (is_listening && is_other(uid)) return true;
  }
  return false;
}

class Client {
 public:
  explicit Client(const std::string &address) : server_(connect(address)) {
    welcome_ = ask(server_, "hello", {});
    description = welcome_.fields.at("description").as<Fields>();
    auto opened = ask(server_, "open", {{"run", to_object(run_)}, {"group", to_object(0)}, {"epoch", to_object(0)}, {"size", to_object(1)}});
    std::string endpoint = address;
    if (opened.fields.count("port") && address.starts_with("tcp://")) {
      endpoint = address.substr(0, address.rfind(':') + 1) + std::to_string(opened.fields["port"].as<int>());
    } else if (opened.fields.count("path")) {
      endpoint = "ipc://" + opened.fields["path"].as<std::string>();
    }
    worker_ = connect(endpoint);
  }

  Reply reset(int seed) {
    auto fields = next();
    fields["seeds"] = to_object(std::vector{seed});
    return ask(worker_, "reset", fields);
  }

  Reply step(const std::string &dtype, const std::vector<int64_t> &shape, const std::string &action) {
    if (auto now = std::chrono::steady_clock::now(); now - last_hold_ > std::chrono::milliseconds(500)) {
      last_hold_ = now;
      ask(server_, "hold", {{"run", to_object(run_)}});
    }
    auto fields = next();
    fields["arrays"] = to_object(std::vector<Spec>{{"action.0", dtype, shape}});
    return ask(worker_, "step", fields, &action);
  }

  void release() { ask(server_, "release", {{"run", to_object(run_)}}); }

  Fields description;

 private:
  template <typename T>
  msgpack::object to_object(const T &value) {
    return msgpack::object(value, zone_);
  }

  // The fields that address the group, with the next seq.
  Fields next() { return {{"run", to_object(run_)}, {"group", to_object(0)}, {"epoch", to_object(0)}, {"seq", to_object(seq_++)}}; }

  zmq::socket_t connect(const std::string &address) {
    const char *insecure = std::getenv("ROLLCAST_INSECURE");
    if (!(insecure && std::string(insecure) == "1") && is_another_users(address))
      throw std::runtime_error(address + " belongs to another user. To use it anyway, set ROLLCAST_INSECURE=1.");
    zmq::socket_t socket(context_, zmq::socket_type::dealer);
    socket.set(zmq::sockopt::linger, 0);
    socket.set(zmq::sockopt::rcvtimeo, 30'000);
    socket.connect(address);
    return socket;
  }

  // Sends a request, with at most one array, and returns the reply. Throws on an error reply.
  Reply ask(zmq::socket_t &peer, const std::string &kind, Fields fields, const std::string *array = nullptr) {
    fields["kind"] = to_object(kind);
    fields["id"] = to_object(++id_);
    msgpack::sbuffer header;
    msgpack::pack(header, fields);
    zone_.clear();
    std::vector frames{zmq::const_buffer("\x01", 1), zmq::const_buffer(header.data(), header.size())};
    if (array) frames.push_back(zmq::buffer(*array));
    zmq::send_multipart(peer, frames);

    std::vector<zmq::message_t> received;
    if (!zmq::recv_multipart(peer, std::back_inserter(received)) || received.size() < 2)
      throw std::runtime_error("No env server answered " + kind + ". Check the address.");
    Reply reply{msgpack::unpack(received[1].data<char>(), received[1].size()), {}, {}};
    reply.fields = reply.header->as<Fields>();
    if (reply.fields.at("kind").as<std::string>() == "error")
      throw std::runtime_error(reply.fields.at("message").as<std::string>());
    size_t frame = 2;
    if (reply.fields.count("arrays"))
      for (const auto &spec : reply.fields["arrays"].as<std::vector<Spec>>())
        reply.arrays[std::get<0>(spec)] = std::move(received.at(frame++));
    return reply;
  }

  zmq::context_t context_;
  zmq::socket_t server_, worker_;
  msgpack::zone zone_;
  Reply welcome_;
  std::string run_ = "cpp-" + std::to_string(std::random_device{}());
  std::chrono::steady_clock::time_point last_hold_;
  int64_t id_ = 0, seq_ = 0;
};
