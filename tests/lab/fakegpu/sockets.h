// The TCP connections that carry the emulated NCCL's data.
#pragma once
#include <arpa/inet.h>
#include <ifaddrs.h>
#include <nccl.h>
#include <net/if.h>
#include <poll.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <set>
#include <sstream>
#include <vector>

#include "fakegpu.h"

namespace fakegpu {

struct Failure {
  ncclResult_t code;
  std::string text;
};
struct Transfer {
  int peer;
  bool sending;
  const void* data;
  size_t size;
};
using Transfers = std::vector<Transfer>;
using Mesh = std::vector<int>;  // a socket for each peer

bool selects(std::string pattern, const std::string& name) {
  bool negated = pattern.starts_with('^'), exact = pattern.substr(negated).starts_with('=');
  std::istringstream list(pattern.substr(negated + exact));
  for (std::string entry; getline(list, entry, ',');)
    if (!entry.empty() && (exact ? name == entry : name.starts_with(entry))) return !negated;
  return negated;
}

sockaddr_in own_address() {
  std::vector<std::string> patterns = {"ib", "^docker,lo,virbr", "docker", "lo"};
  if (auto asked = setting("NCCL_SOCKET_IFNAME"); asked.size() > 1) patterns = {asked};
  ifaddrs* all = nullptr;
  getifaddrs(&all);
  std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(all, freeifaddrs);
  for (auto& pattern : patterns)
    for (auto* each = all; each; each = each->ifa_next)
      if (each->ifa_addr && each->ifa_addr->sa_family == AF_INET && each->ifa_flags & IFF_RUNNING &&
          selects(pattern, each->ifa_name)) {
        log(std::string("interface ") + each->ifa_name);
        return *(sockaddr_in*)each->ifa_addr;
      }
  throw Failure{ncclInvalidUsage, "Bootstrap : no socket interface found"};
}

std::string text_of(const sockaddr_in& address) {
  return std::string(inet_ntoa(address.sin_addr)) + "<" + std::to_string(ntohs(address.sin_port)) + ">";
}

int listen_at(sockaddr_in& address) {
  address = own_address();
  socklen_t size = sizeof address;
  int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (bind(listener, (sockaddr*)&address, size) || listen(listener, 1024) ||
      getsockname(listener, (sockaddr*)&address, &size))
    throw Failure{ncclSystemError, std::string("Call to bind failed : ") + strerror(errno)};
  return listener;
}

int connect_to(const sockaddr_in& address) {
  int peer = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (!connect(peer, (sockaddr*)&address, sizeof address)) return peer;
  throw Failure{ncclSystemError,
                "ncclOsSocketStartConnect: connect to " + text_of(address) + " failed : " + strerror(errno)};
}

struct Lost : Failure {
  int peer;
};

// Moves all of `transfers` at once, in their order for each peer and direction.
void exchange(const Mesh& mesh, Transfers transfers, const std::atomic<bool>& aborted = false) {
  while (std::erase_if(transfers, [](auto& each) { return !each.size; }), !transfers.empty()) {
    if (aborted) throw Failure{ncclInternalError, "aborted"};
    std::set<std::pair<int, bool>> busy;
    std::vector<pollfd> waits;
    for (auto& [peer, sending, data, size] : transfers) {
      if (!busy.insert({peer, sending}).second) continue;
      ssize_t moved = sending ? send(mesh[peer], data, size, MSG_DONTWAIT | MSG_NOSIGNAL)
                              : recv(mesh[peer], (void*)data, size, MSG_DONTWAIT);
      if (!moved || (moved < 0 && errno != EAGAIN && errno != EINTR))
        throw Lost{{ncclRemoteError, "socketProgress: Connection closed by remote peer"}, peer};
      if (moved > 0) data = (const char*)data + moved, size -= moved;
      waits.push_back({mesh[peer], short(sending ? POLLOUT : POLLIN), 0});
    }
    if (std::ranges::all_of(transfers, &Transfer::size)) poll(waits.data(), waits.size(), 20);
  }
}

void put(int socket, const void* data, size_t size) { exchange({socket}, {{0, true, data, size}}); }
void get(int socket, void* data, size_t size) { exchange({socket}, {{0, false, data, size}}); }

}  // namespace fakegpu
