#include "collectives/local_socket.h"

#include <cstring>
#include <fstream>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

namespace anypu::collectives::local_socket {
namespace {

Descriptor open_socket() {
  Descriptor result(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!result) throw_errno("cannot open a local socket");
  return result;
}

// Calls bind or connect. The leading zero byte makes the name abstract.
int with_address(decltype(::connect) call, const Descriptor& socket, const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length = name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  return call(socket.get(), reinterpret_cast<sockaddr*>(&address),
              offsetof(sockaddr_un, sun_path) + 1 + length);
}

bool is_same_user(const Descriptor& connection) {
  ucred peer{};
  socklen_t length = sizeof(peer);
  return getsockopt(connection.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == geteuid();
}

// One byte with room for one descriptor.
struct FileMessage {
  char byte = 0;
  iovec payload{&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))]{};
  msghdr header{
      .msg_iov = &payload, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof(control)};
};

}  // namespace

Descriptor listen(const std::string& name) {
  Descriptor listener = open_socket();
  if (with_address(::bind, listener, name) != 0 || ::listen(listener.get(), SOMAXCONN) != 0) {
    throw_errno("cannot listen on a local socket");
  }
  return listener;
}

Descriptor connect(const std::string& name) {
  Descriptor connection = open_socket();
  if (with_address(::connect, connection, name) != 0 || !is_same_user(connection)) return {};
  return connection;
}

Descriptor accept(const Descriptor& listener) {
  while (true) {
    Descriptor connection(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!connection && (errno == EMFILE || errno == ENFILE)) throw_errno("cannot accept a local connection");
    if (!connection || is_same_user(connection)) return connection;
  }
}

void send_file(const Descriptor& connection, int file) {
  FileMessage message;
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), &file, sizeof(int));
  if (sendmsg(connection.get(), &message.header, MSG_NOSIGNAL) < 0 && errno != EPIPE && errno != ECONNRESET) {
    throw_errno("cannot pass the shared memory to a peer");
  }
}

Descriptor receive_file(const Descriptor& connection) {
  FileMessage message;
  if (recvmsg(connection.get(), &message.header, MSG_CMSG_CLOEXEC) <= 0) return {};
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (rights == nullptr) throw std::runtime_error("cannot receive the shared memory: too many open files");
  int file = -1;
  std::memcpy(&file, CMSG_DATA(rights), sizeof(int));
  return Descriptor(file);
}

bool has_hung_up(const Descriptor& connection) {
  pollfd request{.fd = connection.get(), .events = POLLRDHUP};
  return poll(&request, 1, 0) > 0;
}

std::string namespace_id() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network{};
  stat("/proc/self/ns/net", &network);
  return boot + "/" + std::to_string(network.st_ino) + "/" + std::to_string(geteuid());
}

}  // namespace anypu::collectives::local_socket
