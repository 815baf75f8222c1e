// The kernel driver's commands. Each returns 0 or an error number, and runs with the NIC locked.
#pragma once

#include <rdma/mlx5-abi.h>
#include <rdma/rdma_user_ioctl_cmds.h>

#include <span>

#include "nic.h"

namespace fake_device {

// A write command has a part for the core of uverbs and a part for the driver, both in and out. Libraries of
// other ages have other sizes for each, so they are copied as far as both sides have them.
struct Command {
  Context& context;
  std::span<const u8> core_in, driver_in;
  std::span<u8> core_out, driver_out;

  template <class T>
  T in() const {
    return padded<T>(core_in);
  }
  template <class T>
  T driver() const {
    return padded<T>(driver_in);
  }
  template <class T>
  T& get(u64 handle) const {
    return nic().objects.get<T>(context, handle);
  }

  template <class Core, class Driver = char>
  int reply(const Core& core, const Driver& driver = {}) const {
    std::memcpy(core_out.data(), &core, std::min(sizeof core, core_out.size()));
    std::memcpy(driver_out.data(), &driver, std::min(sizeof driver, driver_out.size()));
    return 0;
  }

  template <class T>
  static T padded(std::span<const u8> bytes) {
    T value{};
    std::memcpy(&value, bytes.data(), std::min(sizeof value, bytes.size()));
    return value;
  }
};

// ioctl.cpp
int run_ioctl(Context& context, ib_uverbs_ioctl_hdr& header);

// device_commands.cpp
int get_context(const Command& command);
int query_device(const Command& command);
int query_port(const Command& command);
int query_gid(const Context& context, u64 port, u64 index, struct ib_uverbs_gid_entry& entry);
int create_address_handle(const Command& command);
// Checks a path, and finds the LID at its end. On Ethernet, that may time out. Each kind of object meets
// timeouts of its own, or the first address handle would use up those meant for queue pairs.
int resolve(const ib_uverbs_qp_dest& destination, Path& path, const std::string& object);
void* map_uar(const Context& context, u64 offset, u64 bytes);

// memory_commands.cpp
struct Registration {
  u64 domain_handle, address, bytes, iova;
  u32 access;
};
int register_memory(Context& context, const Registration& wanted, ib_uverbs_reg_mr_resp& made);
int register_dmabuf(Context& context, const Registration& wanted, int fd, ib_uverbs_reg_mr_resp& made);
int deregister_memory(const Command& command);

// queue_commands.cpp. The templates take the plain or the extended form of their command.
template <class Form>
int create_cq(const Command& command);
int destroy_cq(const Command& command);
int create_srq(const Command& command);
template <class Form>
int create_qp(const Command& command);
int query_qp(const Command& command);
int destroy_qp(const Command& command);

// modify_qp.cpp
int modify_qp(const Command& command);

}  // namespace fake_device
