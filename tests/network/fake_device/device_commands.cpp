// The commands for a device, its one port, paths, and pages of doorbell registers.
#include <rdma/ib_user_ioctl_verbs.h>
#include <sys/mman.h>

#include <algorithm>

#include "driver.h"
#include "gpu.h"

namespace fake_device {
namespace {

constexpr u8 kPortDown = 1, kPortActive = 4, kPolling = 2, kLinkUp = 5;
constexpr u8 kInfiniBand = 1, kEthernet = 2;
constexpr u32 kHcaAtomics = 1, kMaxObjects = 1 << 17;

}  // namespace

int get_context(const Command& command) {
  mlx5_ib_alloc_ucontext_resp driver{};
  driver.qp_tab_size = kMaxObjects;
  driver.bf_reg_size = switches().no_write_combining ? 0 : 512;
  driver.cache_line_size = 64;
  driver.max_sq_desc_sz = driver.max_rq_desc_sz = kMaxWqeBytes;
  driver.max_send_wqebb = driver.max_recv_wr = driver.max_srq_recv_wr = kMaxWork;
  driver.num_ports = 1;
  driver.response_length = std::min(sizeof driver, command.driver_out.size());
  driver.cqe_version = 1;
  driver.cmds_supp_uhw = MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE | MLX5_USER_CMDS_SUPP_UHW_CREATE_AH;
  driver.log_uar_size = std::countr_zero(kUarBytes);
  driver.num_uars_per_page = 1;
  ib_uverbs_get_context_resp core{};
  core.async_fd = command.context.async_events.new_reader();
  core.num_comp_vectors = 1;
  return command.reply(core, driver);
}

int query_device(const Command& command) {
  if (command.core_out.empty()) return ENOSPC;  // The library asks so whether write commands can be ioctls.
  ib_uverbs_ex_query_device_resp extended{};
  extended.response_length = std::min(sizeof extended, command.core_out.size());
  ib_uverbs_query_device_resp& device = extended.base;
  device.fw_ver = u64{28} << 32 | 39 << 16 | 1002;
  device.node_guid = device.sys_image_guid = __builtin_bswap64(u64{2} << 56 | command.context.lid);
  device.vendor_id = 0x2c9;
  device.vendor_part_id = 4129;
  device.max_mr_size = ~u64{0};
  device.max_qp = device.max_cq = device.max_mr = device.max_pd = device.max_srq = device.max_ah =
      kMaxObjects;
  device.max_qp_wr = kMaxWork;
  device.max_srq_wr = kMaxWork - 1;
  device.max_sge = device.max_sge_rd = device.max_srq_sge = kMaxSges;
  device.max_cqe = kMaxCqes;
  device.max_qp_rd_atom = device.max_qp_init_rd_atom = kMaxReads;
  device.atomic_cap = switches().no_atomics ? 0 : kHcaAtomics;
  device.max_pkeys = kPartitionKeys.size();
  device.phys_port_cnt = 1;
  return command.reply(extended);
}

int query_port(const Command& command) {
  const u8 number = command.in<ib_uverbs_query_port>().port_num;
  require(number == 1, "a query names port ", +number, " of a device whose only port is 1");
  ib_uverbs_query_port_resp port{};
  port.state = nic().port_down ? kPortDown : kPortActive;
  port.phys_state = nic().port_down ? kPolling : kLinkUp;
  port.max_mtu = 5;
  port.active_mtu = active_mtu();
  port.active_width = 2;    // 4 lanes
  port.active_speed = 128;  // of 100 Gb/s
  port.max_msg_sz = kMaxMessageBytes;
  port.gid_tbl_len = kGidTableSize;
  port.pkey_tbl_len = kPartitionKeys.size();
  port.lid = switches().roce ? 0 : command.context.lid;
  port.link_layer = switches().roce ? kEthernet : kInfiniBand;
  port.flags = switches().roce ? IB_UVERBS_QPF_GRH_REQUIRED : 0;
  return command.reply(port);
}

int query_gid(const Context& context, u64 port, u64 index, ib_uverbs_gid_entry& entry) {
  require(port == 1, "a query names port ", port, " of a device whose only port is 1");
  if (index >= valid_gids()) return index < kGidTableSize ? ENODATA : EINVAL;
  std::memcpy(entry.gid, gid_of(context.lid, index).data(), sizeof entry.gid);
  entry.gid_index = index;
  entry.port_num = port;
  const u32 roce_version = index % 2 ? IB_UVERBS_GID_TYPE_ROCE_V2 : IB_UVERBS_GID_TYPE_ROCE_V1;
  entry.gid_type = switches().roce ? roce_version : u32{IB_UVERBS_GID_TYPE_IB};
  return 0;
}

int resolve(const ib_uverbs_qp_dest& destination, Path& path, const std::string& object) {
  static std::map<std::string, u64> timeouts;
  const bool roce = switches().roce;
  require(destination.port_num == 1, "a path starts from port ", +destination.port_num);
  require(destination.is_global || !roce, "a path is without a GRH, which RoCE needs");
  require(destination.dlid || roce, "a path leads to LID 0");
  require(destination.sl < (roce ? 8 : 16), "a path has service level ", +destination.sl);
  path.global = destination.is_global;
  path.lid = roce ? lid_of(destination.dgid) : destination.dlid;
  path.service_level = destination.sl;
  if (!path.global) return 0;
  path.traffic_class = destination.traffic_class;
  require(destination.sgid_index < valid_gids(), "a path starts from GID ", +destination.sgid_index,
          ", a gap");
  require(destination.hop_limit || !roce, "a path has hop limit 0");
  require(std::ranges::equal(destination.dgid, gid_of(path.lid, destination.sgid_index)),
          "a path leads to a GID that GID ", +destination.sgid_index, " cannot reach");
  if (!roce || timeouts[object] == switches().route_timeouts) return 0;
  count("route timeouts of ", object);
  return ++timeouts[object], ETIMEDOUT;
}

// The library asks the kernel only on Ethernet, for the next hop's MAC address.
int create_address_handle(const Command& command) {
  const auto in = command.in<ib_uverbs_create_ah>();
  ib_uverbs_qp_dest destination{};
  std::ranges::copy(in.attr.grh.dgid, destination.dgid);
  destination.sgid_index = in.attr.grh.sgid_index;
  destination.hop_limit = in.attr.grh.hop_limit;
  destination.dlid = in.attr.dlid;
  destination.sl = in.attr.sl;
  destination.is_global = in.attr.is_global;
  destination.port_num = in.attr.port_num;
  Path path{};
  if (const int error = resolve(destination, path, "address handles")) return error;
  mlx5_ib_create_ah_resp driver{sizeof driver, {2, 0, 0, 0, u8(path.lid >> 8), u8(path.lid)}, {}};
  const Domain& domain = command.get<Domain>(in.pd_handle);
  return command.reply(nic().objects.make<AddressHandle>(command.context, {&domain}).handle, driver);
}

void* map_uar(const Context& context, u64 offset, u64 bytes) {
  Uar& uar = nic().objects.get<Uar>(context, offset / kUarBytes);
  require(!uar.page && bytes == kUarBytes, "a doorbell page is mapped twice, or not whole");
  const int fd = memfd_create("doorbells", MFD_CLOEXEC);
  require(fd >= 0 && !ftruncate(fd, bytes), "no doorbell page: ", std::strerror(errno));
  const auto map = [&] { return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0); };
  uar.page = static_cast<u8*>(map());
  uar.user_page = map();
  close(fd);
  count("doorbell pages");
  return uar.user_page;
}

Uar::~Uar() {
  if (in_gpu) gpu::unmap_page(user_page);
  if (page) munmap(page, kUarBytes);
}

}  // namespace fake_device
