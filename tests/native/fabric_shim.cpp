// A libfabric that gives the answers of efa, cxi or verbs;ofi_rxm, and moves data with the TCP provider of
// the library at REAL_LIBFABRIC, on the loopback interface. It passes other providers through.
//
//   SHIM_PROVIDER   the provider that it plays
//   SHIM_NICS       its domains and their PCI buses, such as "cxi0=41 cxi1=c1"
//   SHIM_MINOR      its version is 1.SHIM_MINOR
//   SHIM_LACKS      any of: p2p and gdrcopy, without which GPU memory needs CUDA calls; in-order, on efa
#include <dlfcn.h>
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <unistd.h>

#include <cstring>
#include <sstream>
#include <string>

#include "expect.h"

#define REAL(name) reinterpret_cast<decltype(&name)>(dlsym(real_library(), #name))

namespace {

constexpr int kCudaApiPermitted = 10, kEfaWriteInOrder = -0xefa0000 + 6;

void* real_library() {
  static void* const handle = dlopen(REAL_LIBFABRIC, RTLD_NOW | RTLD_DEEPBIND);
  EXPECT(handle);
  return handle;
}

std::string setting(const char* name, const char* otherwise = "") {
  return std::getenv(name) ? std::getenv(name) : otherwise;
}

uint32_t own_version() { return FI_VERSION(1, std::stoi(setting("SHIM_MINOR", "22"))); }
bool plays(const char* provider) { return provider && setting("SHIM_PROVIDER") == provider; }
bool lacks(const char* feature) { return setting("SHIM_LACKS").find(feature) != std::string::npos; }

void set_name(char*& name, const std::string& to) {
  std::free(name);
  name = strdup(to.c_str());
}

// The real provider's name and functions, and what the link has asked for. A process has one link at a time.
std::string tcp_provider;
fi_ops_fabric fabric_calls;
fi_ops_domain domain_calls;
fi_ops_mr memory_calls;
fi_ops_rma rma_calls;
bool cuda_permitted, in_order;

// Gives an object a table of its own, which the caller may change.
template <class Table>
Table& override_calls(Table*& table, Table& original) {
  static Table changed;
  std::memcpy(&original, table, std::min(table->size, sizeof original));
  changed = original;
  return *(table = &changed);
}

// Copies of an fi_info share it, and it is never freed.
fid_nic* make_nic(uint8_t bus) {
  static fi_ops calls = [] {
    fi_ops made{};
    made.size = sizeof made;
    made.close = [](fid*) { return 0; };
    made.control = [](fid* nic, int, void* copy) { return *static_cast<fid**>(copy) = nic, 0; };
    return made;
  }();
  return new fid_nic{
      {0, nullptr, &calls}, nullptr, new fi_bus_attr{FI_BUS_PCI, {{0, bus, 0, 0}}}, nullptr, nullptr};
}

int set_option(fid*, int, int option, const void* value, size_t bytes) {
  if (option == FI_OPT_FI_HMEM_P2P && plays("efa")) return lacks("p2p") ? -FI_EOPNOTSUPP : 0;
  if (fi_version() < FI_VERSION(1, 18)) return -FI_ENOPROTOOPT;
  if (option != kCudaApiPermitted && !(option == kEfaWriteInOrder && plays("efa"))) return -FI_ENOPROTOOPT;
  if (bytes != sizeof(bool)) return -FI_EINVAL;
  if (lacks(option == kCudaApiPermitted ? "gdrcopy" : "in-order")) return -FI_EOPNOTSUPP;
  (option == kCudaApiPermitted ? cuda_permitted : in_order) = *static_cast<const bool*>(value);
  return 0;
}

// cxi would pin an operand that has no descriptor.
void expect_descriptor(const fi_msg_rma& transfer) { EXPECT(transfer.desc && transfer.desc[0]); }

ssize_t write(fid_ep* endpoint, const fi_msg_rma* transfer, uint64_t flags) {
  expect_descriptor(*transfer);
  if (plays("efa") && !in_order) {  // It lands, its acknowledgement is lost, and it lands again.
    static fi_context2 unreported;
    fi_msg_rma first = *transfer;
    first.context = &unreported;
    if (const ssize_t result = rma_calls.writemsg(endpoint, &first, flags)) return result;
    usleep(50'000);
  }
  return rma_calls.writemsg(endpoint, transfer, flags);
}

ssize_t read(fid_ep* endpoint, const fi_msg_rma* transfer, uint64_t flags) {
  expect_descriptor(*transfer);
  return rma_calls.readmsg(endpoint, transfer, flags);
}

// Host memory stands in for the GPU's.
int register_memory(fid* domain, const fi_mr_attr* request, uint64_t flags, fid_mr** region) {
  EXPECT(request->iface == FI_HMEM_SYSTEM || (request->iface == FI_HMEM_CUDA && !cuda_permitted));
  fi_mr_attr on_host = *request;
  on_host.iface = FI_HMEM_SYSTEM;
  return memory_calls.regattr(domain, &on_host, flags, region);
}

fi_info* as_tcp(const fi_info* played) {
  fi_info* info = fi_dupinfo(played);
  set_name(info->fabric_attr->prov_name, tcp_provider);
  set_name(info->domain_attr->name, "lo");
  info->caps &= ~FI_HMEM;
  info->nic = nullptr;
  return info;
}

int open_endpoint(fid_domain* domain, fi_info* info, fid_ep** endpoint, void* context) {
  if (const int result = domain_calls.endpoint(domain, as_tcp(info), endpoint, context)) return result;
  static fi_ops_ep endpoint_calls;
  override_calls((*endpoint)->ops, endpoint_calls).setopt = set_option;
  fi_ops_rma& calls = override_calls((*endpoint)->rma, rma_calls);
  calls.writemsg = write, calls.readmsg = read;
  cuda_permitted = true, in_order = false;
  return 0;
}

int open_domain(fid_fabric* fabric, fi_info* info, fid_domain** domain, void* context) {
  if (const int result = fabric_calls.domain(fabric, as_tcp(info), domain, context)) return result;
  override_calls((*domain)->ops, domain_calls).endpoint = open_endpoint;
  override_calls((*domain)->mr, memory_calls).regattr = register_memory;
  return 0;
}

}  // namespace

uint32_t fi_version() { return own_version(); }
fi_info* fi_dupinfo(const fi_info* info) { return REAL(fi_dupinfo)(info); }
void fi_freeinfo(fi_info* info) { REAL(fi_freeinfo)(info); }
const char* fi_strerror(int error) { return REAL(fi_strerror)(error); }

int fi_getinfo(uint32_t version, const char* node, const char* service, uint64_t flags, const fi_info* hints,
               fi_info** list) {
  EXPECT(fi_version() == own_version());  // Its calls to itself must not reach another libfabric.
  if (version > fi_version()) return -FI_ENOSYS;
  version = std::min(version, REAL(fi_version)());
  if (!plays(hints->fabric_attr->prov_name))
    return REAL(fi_getinfo)(version, node, service, flags, hints, list);
  // The verbs provider claims the order of InfiniBand's specification, whatever the routing.
  const uint64_t order = hints->tx_attr->msg_order;
  if (order & FI_ORDER_RAW && !plays("verbs;ofi_rxm")) return -FI_ENODATA;

  fi_info *wanted = fi_dupinfo(hints), *tcp;
  set_name(wanted->fabric_attr->prov_name, "tcp;ofi_rxm");
  wanted->caps &= ~FI_HMEM;
  EXPECT(REAL(fi_getinfo)(version, "127.0.0.1", nullptr, FI_SOURCE, wanted, &tcp) == 0);
  tcp_provider = tcp->fabric_attr->prov_name;
  std::istringstream nics(setting("SHIM_NICS", "nic0=10"));
  for (std::string nic; nics >> nic; list = &(*list)->next) {
    fi_info& offer = *(*list = fi_dupinfo(tcp));
    set_name(offer.fabric_attr->prov_name, hints->fabric_attr->prov_name);
    set_name(offer.domain_attr->name, nic.substr(0, nic.find('=')));
    offer.nic = make_nic(std::stoi(nic.substr(nic.find('=') + 1), nullptr, 16));
    offer.caps |= hints->caps & FI_HMEM;
    offer.tx_attr->msg_order = offer.rx_attr->msg_order = order;
    offer.ep_attr->max_order_raw_size = offer.ep_attr->max_order_waw_size = offer.ep_attr->max_msg_size;
    if (!plays("cxi")) offer.domain_attr->mr_mode |= FI_MR_LOCAL;
  }
  fi_freeinfo(wanted), fi_freeinfo(tcp);
  return 0;
}

int fi_fabric(fi_fabric_attr* attributes, fid_fabric** fabric, void* context) {
  if (!plays(attributes->prov_name)) return REAL(fi_fabric)(attributes, fabric, context);
  fi_fabric_attr tcp = *attributes;
  tcp.prov_name = tcp_provider.data();
  if (const int result = REAL(fi_fabric)(&tcp, fabric, context)) return result;
  override_calls((*fabric)->ops, fabric_calls).domain = open_domain;
  return 0;
}
