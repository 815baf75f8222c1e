#include "message.h"

#include <cstring>

namespace pyshmem::core {
namespace {

using Kind = Request::Kind;

bool well_formed(const MessageEntry& entry) {
  if (entry.kind == Kind::Atomic) return entry.bytes == 4 || entry.bytes == 8;
  return (entry.kind == Kind::Write || entry.kind == Kind::Read) && entry.bytes;
}

Update read_update(const char* at) {
  Update update;
  std::memcpy(&update, at, sizeof update);
  update.adds = *at != 0;  // Any other byte would be no bool.
  return update;
}

}  // namespace

char* write_entry(char* at, const Request& request, u64 offset, u32 bytes) {
  const bool fence = request.fence && !offset;
  const MessageEntry entry{
      request.remote.address + offset, request.remote.key, bytes, request.kind, fence, {}};
  std::memcpy(at, &entry, sizeof entry);
  if (request.kind == Kind::Atomic) std::memcpy(at + sizeof entry, &request.update, sizeof(Update));
  return at + sizeof entry;
}

Syndrome answer(Call& call, Backend& backend, std::span<char> entries, std::vector<char>& reply) {
  thread_local std::vector<Request> requests;
  requests.clear();
  const u64 start = reply.size();
  u64 end = start;
  while (!entries.empty()) {
    MessageEntry entry;
    if (entries.size() < sizeof entry) return Syndrome::RemoteInvalidRequest;
    std::memcpy(&entry, entries.data(), sizeof entry);
    end += reply_bytes(entry.kind, entry.bytes);
    if (!well_formed(entry) || request_bytes(entry.kind, entry.bytes) > entries.size() ||
        end > kMessageBytes) {
      return Syndrome::RemoteInvalidRequest;
    }
    char* rest = entries.data() + sizeof entry;
    const Update update = entry.kind == Kind::Atomic ? read_update(rest) : Update{};
    requests.push_back({entry.kind,
                        entry.fence != 0,
                        entry.bytes,
                        {entry.address, entry.key},
                        {rest, nullptr},
                        {},
                        update,
                        0});
    entries = entries.subspan(request_bytes(entry.kind, entry.bytes));
  }

  reply.resize(end);
  char* result = reply.data() + start;
  for (Request& request : requests) {
    if (request.kind != Kind::Write) request.local.address = result;
    result += reply_bytes(request.kind, request.bytes);
  }
  const Outcome outcome = backend.execute(call, call.health.me(), requests);
  for (const Request& request : requests) {
    if (request.kind == Kind::Atomic) std::memcpy(request.local.address, &request.old, sizeof request.old);
  }
  return outcome.syndrome;
}

void append_time(std::vector<char>& reply) {
  const u64 now = clock_ns();
  const char* bytes = reinterpret_cast<const char*>(&now);
  if (reply.size() + sizeof now <= kMessageBytes) reply.insert(reply.end(), bytes, bytes + sizeof now);
}

}  // namespace pyshmem::core
