#pragma once

#include <string>

#include "base/descriptor.h"

// Abstract Unix sockets, over which a segment's descriptor travels. They leave no file, and are reachable
// only from the same network namespace of the same kernel. No call blocks, and other users are turned away.
namespace anypu::collectives::local_socket {

Descriptor listen(const std::string& name);
// Empty if no process of this user listens.
Descriptor connect(const std::string& name);
// Empty if no process of this user waits.
Descriptor accept(const Descriptor& listener);

void send_file(const Descriptor& connection, int file);
// Empty if none has arrived.
Descriptor receive_file(const Descriptor& connection);

bool has_hung_up(const Descriptor& connection);

// Differs between processes that cannot reach each other's sockets, unless one machine is the other's clone.
std::string namespace_id();

}  // namespace anypu::collectives::local_socket
