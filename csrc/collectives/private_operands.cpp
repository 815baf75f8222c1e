#include "private_operands.h"

#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <exception>

namespace pyshmem::core {
namespace {

// Zero if it is not known.
u32 pid_namespace() {
  static const u32 number = [] {
    struct stat status;
    return stat("/proc/self/ns/pid", &status) ? 0 : status.st_ino;
  }();
  return number;
}

}  // namespace

PrivateOperands::PrivateOperands(Group& group, WaitContext& waiter, const Signature& signature,
                                 const char* source, char* target, u64 bytes)
    : group_(group), waiter_(waiter), signature_(signature) {
  if (!group.direct() || group.refuses_private_access || bytes < kMinBytes ||
      sizeof(Places) * group.size() > kPayloadBytes)
    return;
  own_ = {source, target, getpid(), pid_namespace()};
  const PageMap& pages = group.pages;
  const bool lasts =
      source && (source == target || !pages.may_have_alias(source) || !pages.may_have_alias(target));
  open_ = group.agree(waiter, signature, lasts, &own_, sizeof own_);
}

PrivateOperands::~PrivateOperands() {
  if (open_ && std::uncaught_exceptions() && group_.size() <= kMaxPrivateReaders)
    group_.for_others([&](int writer) { group_.gate(writer, group_.rank()).close(); });
}

void PrivateOperands::read(char* to, int member, u64 offset, u64 bytes) {
  if (member == group_.rank())
    return to == own_.source + offset ? void() : copy_bytes(to, own_.source + offset, bytes);
  const Places theirs = places_of(member);
  // In another namespace, the same number would be another process's.
  read_refused_ |= !own_.pid_namespace || theirs.pid_namespace != own_.pid_namespace;
  for (u64 done = 0; done < bytes && !read_refused_;) {
    const iovec here{to + done, bytes - done},
        there{const_cast<char*>(theirs.source) + offset + done, bytes - done};
    const ssize_t moved = process_vm_readv(theirs.pid, &here, 1, &there, 1, 0);  // at most 2 GiB
    read_refused_ = moved <= 0;
    done += moved;
  }
}

bool PrivateOperands::probe() {
  char byte;
  for (int member = 0; member < group_.size(); ++member) read(&byte, member, 0, 1);
  return finish();
}

void PrivateOperands::write(int member, u64 offset, const char* from, u64 bytes) {
  const Places theirs = places_of(member);
  write_refused_ = read_refused_ || write_refused_ ||
                   !group_.gate(group_.rank(), member).write(theirs.pid, theirs.target + offset, from, bytes);
}

// The addresses travel again, for the accesses that follow a probe.
bool PrivateOperands::finish() {
  constexpr u64 kRead = 1, kWritten = 2;
  const u64 votes = group_.agree(waiter_, signature_, !read_refused_ * kRead | !write_refused_ * kWritten,
                                 &own_, sizeof own_);
  group_.refuses_private_access = votes != (kRead | kWritten);
  return votes & kRead;
}

}  // namespace pyshmem::core
