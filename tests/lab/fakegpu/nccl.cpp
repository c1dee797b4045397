// NCCL's API over a full mesh of TCP connections. Operations run in their stream's queue.
// The version and the error texts come from the real libnccl, which torch still loads.
#include <netinet/tcp.h>
#include <unistd.h>

#include <mutex>
#include <thread>
#include <utility>

#include "reductions.h"
#include "sockets.h"

using namespace fakegpu;

namespace {

struct Member {
  sockaddr_in address;
  char host[64];
  int gpu, rank, size, color, key;
};

}  // namespace

struct ncclComm {
  int rank, size;
  std::vector<Member> members;
  Mesh control, data;  // for the calling thread, and for the stream
  std::set<int> connected;  // the classes of size that have been used
  std::atomic<int> unfinished = 0;
  std::atomic<bool> aborted = false;
  std::atomic<ncclResult_t> error = ncclSuccess;
};

namespace {

char last_error[1024];
bool last_error_is_null;
constexpr double kPollSeconds = 0.002;

// As NCCL logs: to standard output, or to NCCL_DEBUG_FILE, which is emptied when it is opened.
void debug(const std::string& level, const std::string& text) {
  static const std::string wanted = setting("NCCL_DEBUG");
  if (wanted != "INFO" && wanted != level) return;
  static FILE* file = fopen(setting("NCCL_DEBUG_FILE").c_str(), "w") ?: stdout;
  fprintf(file, "%s:%d:%d [0] NCCL %s %s\n", host_name().c_str(), getpid(), gettid(), level.c_str(), text.c_str());
  fflush(file);
}

ncclResult_t remember(const Failure& failure) {
  snprintf(last_error, sizeof last_error, "%s", failure.text.c_str());
  if (!failure.text.empty()) debug("WARN", failure.text);
  return failure.code;
}

ncclResult_t guarded(const std::function<void()>& call) {
  try {
    call();
    return ncclSuccess;
  } catch (const Failure& failure) {
    return remember(failure);
  }
}

Failure injected(const Words& fault, ncclResult_t usual) {
  last_error_is_null = fault.contains("null");
  return {ncclResult_t(fault.number("code", usual)), fault.contains("empty") ? "" : "an injected fault"};
}

// NCCL takes processes with different values of NCCL_HOSTID to be on different hosts.
std::string host_id() { return setting("NCCL_HOSTID", host_name().c_str()); }

// Communicators

void introduce(int listener) {  // the root: tells every rank of all the others, once all have come
  std::vector<Member> members;
  std::vector<int> sockets;
  guarded([&] {
    do
      get(sockets.emplace_back(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC)), &members.emplace_back(),
          sizeof(Member));
    while (int(members.size()) < members[0].size);
    std::ranges::sort(members, {}, &Member::rank);
    for (int each : sockets) put(each, members.data(), members.size() * sizeof(Member));
  });
  for (int each : sockets) close(each);
  close(listener);
}

// `meet` trades this process's details for those of all the members, in their new order.
ncclComm* form(const std::function<std::vector<Member>(Member)>& meet) {
  Member self = {.gpu = physical_device()};
  host_id().copy(self.host, sizeof self.host - 1);
  int listener = listen_at(self.address);
  auto members = meet(self);
  if (members.empty()) {
    close(listener);
    return nullptr;
  }
  int size = members.size(), rank = 0;
  while (memcmp(&members[rank].address, &self.address, sizeof self.address)) rank++;
  for (int peer = 0; peer < size; peer++)
    if (peer != rank && members[peer].gpu == self.gpu && !strcmp(members[peer].host, self.host))
      throw Failure{ncclInvalidUsage, "Multiple Ranks are using the same GPU/Partition."};

  auto* comm = new ncclComm{rank, size, members, Mesh(size, -1), Mesh(size, -1)};
  Mesh* meshes[] = {&comm->control, &comm->data};
  for (int peer = 0; peer < rank; peer++)
    for (int which : {0, 1}) {
      int hello[] = {which, rank};
      put((*meshes[which])[peer] = connect_to(members[peer].address), hello, sizeof hello);
    }
  for (int left = 2 * (size - 1 - rank), hello[2]; left; left--) {
    int socket = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    get(socket, hello, sizeof hello);
    (*meshes[hello[0]])[hello[1]] = socket;
  }
  close(listener);
  for (int on = 1; Mesh* mesh : meshes)
    for (int socket : *mesh) setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  log("communicator: rank " + std::to_string(rank) + " of " + std::to_string(size) + " at " + text_of(self.address));
  return comm;
}

template <class T>
std::vector<T> gather(ncclComm* comm, const Mesh& mesh, const T& own) {
  std::vector<T> all(comm->size, own);
  Transfers transfers;
  for (int peer = 0; peer < comm->size; peer++)
    if (peer != comm->rank)
      transfers.insert(transfers.end(), {{peer, true, &own, sizeof own}, {peer, false, &all[peer], sizeof own}});
  exchange(mesh, transfers, comm->aborted);
  return all;
}

// Operations

// A kernel that cannot finish spins until the communicator is aborted. A peer on this host is reached through memory,
// where its death shows no error.
void run(ncclComm* comm, cudaStream_t stream, std::function<void()> kernel) {
  int counted = !capturing(stream);  // a graph's kernel runs any number of times
  comm->unfinished += counted;
  enqueue(stream, [=] {
    try {
      if (comm->error) throw Failure{};
      kernel();
      comm->unfinished -= counted;
      return;
    } catch (const Lost& lost) {
      const Member& peer = comm->members[lost.peer];
      if (peer.host != host_id()) comm->error = remember({lost.code, lost.text + " " + text_of(peer.address)});
    } catch (const Failure& failure) {
      if (failure.code && !comm->aborted) comm->error = remember(failure);
    }
    while (!comm->aborted) nap(kPollSeconds);
    comm->unfinished -= counted;
  });
}

// Every collective is this: `senders` each send a piece to `receivers`, who keep them side by side or reduce them.
constexpr int kAll = -1;
struct Shape {
  size_t count;
  ncclDataType_t type;
  int senders = kAll, receivers = kAll, op = -1;
  bool sliced = false;  // each receiver gets its own piece
  bool operator==(const Shape&) const = default;
};

void transport(ncclComm* comm, const char* from, char* to, Shape shape) {
  // NCCL does not compare the ranks' calls, and a mismatch is undefined. Here it always hangs.
  if (std::ranges::count(gather(comm, comm->data, shape), shape) != comm->size) throw Failure{};
  auto among = [](int which, int rank) { return which == kAll || which == rank; };
  size_t piece = shape.count * width(shape.type), step = shape.senders == kAll ? piece : 0;
  bool reducing = shape.op >= 0 && among(shape.receivers, comm->rank);
  auto parts = std::make_unique_for_overwrite<char[]>(reducing ? piece * comm->size : 0);
  Transfers transfers;
  for (int peer = 0; peer < comm->size; peer++) {
    bool sending = among(shape.senders, comm->rank) && among(shape.receivers, peer);
    bool receiving = among(shape.senders, peer) && among(shape.receivers, comm->rank);
    const char* source = from + (shape.sliced ? peer * piece : 0);
    char* target = (reducing ? parts.get() : to) + peer * step;
    if (peer == comm->rank && sending) memmove(target, source, piece);
    if (peer != comm->rank && sending) transfers.push_back({peer, true, source, piece});
    if (peer != comm->rank && receiving) transfers.push_back({peer, false, target, piece});
  }
  exchange(comm->data, transfers, comm->aborted);
  if (reducing) reduce(to, parts.get(), shape.count, comm->size, shape.type, ncclRedOp_t(shape.op));
}

// NCCL connects at the first collective, which blocks the caller until its peers make theirs.
void connect_peers(ncclComm* comm) {
  gather(comm, comm->control, char());
  for (int peer = 0; peer < comm->size; peer++) {
    if (peer == comm->rank) continue;
    std::string route = "Channel 00/0 : " + std::to_string(comm->rank) + "[0] -> " + std::to_string(peer) + "[0] ";
    bool near = comm->members[peer].host == host_id();
    debug("INFO", route + (near ? "via P2P/CUMEM" : "[send] via NET/Socket/0"));
  }
}

ncclResult_t collective(ncclComm* comm, cudaStream_t stream, const void* from, void* to, Shape shape) {
  static std::atomic<int> issued;
  if (!comm) return ncclInvalidArgument;
  return guarded([&] {
    Words fault = fakegpu::fault();
    if (++issued < fault.number("at", 1) || comm->size < fault.number("among", 1)) fault.clear();
    if (fault.contains("call-error")) throw injected(fault, ncclSystemError);
    if (comm->connected.empty()) connect_peers(comm);
    // The size picks the algorithm, and each algorithm is connected at its first use.
    if (comm->connected.insert(std::bit_width(shape.count) / 4).second) nap(fault.number("slow-connect", 0));
    run(comm, stream, [=] {
      if (fault.contains("hang")) throw Failure{};
      if (fault.contains("async-error")) throw injected(fault, ncclRemoteError);
      transport(comm, (const char*)from, (char*)to, shape);
      if (fault.contains("wrong") && shape.op >= 0 && shape.count > 1) *(char*)to ^= 1;
    });
  });
}

thread_local int group_depth;
thread_local std::map<std::pair<ncclComm*, cudaStream_t>, Transfers> grouped;

ncclResult_t point_to_point(ncclComm* comm, cudaStream_t stream, Transfer transfer) {
  ncclGroupStart();
  grouped[{comm, stream}].push_back(transfer);
  return ncclGroupEnd();
}

}  // namespace

extern "C" {

const char* ncclGetLastError(ncclComm_t) { return last_error_is_null ? nullptr : last_error; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  if (!comm) return ncclInvalidArgument;
  *error = comm->error;
  return ncclSuccess;
}
ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}
ncclResult_t ncclCommRegister(const ncclComm_t, void* data, size_t, void** handle) {
  *handle = data;
  return ncclSuccess;
}
ncclResult_t ncclCommDeregister(const ncclComm_t, void*) { return ncclSuccess; }
ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  while (comm && comm->unfinished) nap(kPollSeconds);
  return ncclSuccess;
}
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  ncclCommFinalize(comm);
  return ncclCommAbort(comm);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!comm) return ncclSuccess;  // torch's watchdog aborts twice
  comm->aborted = true;
  for (Mesh* mesh : {&comm->control, &comm->data})
    for (int socket : *mesh) shutdown(socket, SHUT_RDWR);
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  return guarded([&] { std::thread(introduce, listen_at(*(sockaddr_in*)id)).detach(); });
}

// Always blocking, even if the configuration asks otherwise.
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return guarded([&] {
    Words fault = fakegpu::fault();
    if (size < fault.number("among", 1)) fault.clear();
    nap(fault.number("slow-init", 0));
    if (fault.contains("init-error")) throw injected(fault, ncclSystemError);
    debug("INFO", "Using network Socket");
    if (FILE* dump = fopen(setting("NCCL_TOPO_DUMP_FILE").c_str(), "w")) fclose(dump);
    *comm = form([&](Member self) {
      self.rank = rank, self.size = size;
      std::vector<Member> members(size);
      int root = connect_to(*(sockaddr_in*)&id);
      put(root, &self, sizeof self);
      get(root, members.data(), size * sizeof self);
      close(root);
      return members;
    });
  });
}
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(comm, size, id, rank, nullptr);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* comm, ncclConfig_t*) {
  return guarded([&] {
    *comm = form([&](Member self) {
      self.color = color, self.key = key;
      auto members = gather(parent, parent->control, self);
      std::erase_if(members, [&](auto& each) { return each.color != color || color == NCCL_SPLIT_NOCOLOR; });
      std::ranges::stable_sort(members, {}, &Member::key);
      return members;
    });
  });
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective(comm, stream, from, to, {count, type, kAll, kAll, op});
}
ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return collective(comm, stream, from, to, {count, type, kAll, root, op});
}
ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  return collective(comm, stream, from, to, {count, type, kAll, kAll, op, true});
}
ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return collective(comm, stream, from, to, {count, type, root});
}
ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}
ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return collective(comm, stream, from, to, {count, type});
}
ncclResult_t ncclGather(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        cudaStream_t stream) {
  return collective(comm, stream, from, to, {count, type, kAll, root});
}
ncclResult_t ncclAlltoAll(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  return collective(comm, stream, from, to, {count, type, kAll, kAll, -1, true});
}
ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return point_to_point(comm, stream, {peer, true, from, count * width(type)});
}
ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return point_to_point(comm, stream, {peer, false, to, count * width(type)});
}

// A group joins sends and receives into one kernel. Collectives and set-up in a group are not deferred.
ncclResult_t ncclGroupStart() {
  group_depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (--group_depth) return ncclSuccess;
  for (auto& [where, transfers] : std::exchange(grouped, {}))
    run(where.first, where.second, [comm = where.first, transfers = transfers] {
      Transfers remote, own[2];
      for (auto& each : transfers) (each.peer == comm->rank ? own[each.sending] : remote).push_back(each);
      for (size_t at = 0; at < own[0].size(); at++)
        memmove((void*)own[0][at].data, own[1].at(at).data, own[0][at].size);
      exchange(comm->data, remote, comm->aborted);
    });
  return ncclSuccess;
}

}  // extern "C"

// The real library must never be given one of our communicators.
// clang-format off
#define UNSUPPORTED(name)                          \
  ncclResult_t refuse_##name() asm(#name);         \
  ncclResult_t refuse_##name() { return remember({ncclInvalidUsage, #name " is not emulated"}); }
UNSUPPORTED(ncclCommGetUniqueId) UNSUPPORTED(ncclCommGrow) UNSUPPORTED(ncclCommInitAll)
UNSUPPORTED(ncclCommInitRankScalable) UNSUPPORTED(ncclCommMemStats) UNSUPPORTED(ncclCommResume)
UNSUPPORTED(ncclCommRevoke) UNSUPPORTED(ncclCommShrink) UNSUPPORTED(ncclCommSuspend)
UNSUPPORTED(ncclCommWindowRegister) UNSUPPORTED(ncclDevCommCreate) UNSUPPORTED(ncclRedOpCreatePreMulSum)
