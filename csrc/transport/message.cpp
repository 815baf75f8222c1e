#include "message.h"

#include <cstddef>
#include <cstring>

namespace pyshmem::core {
namespace {

using Kind = Request::Kind;

bool well_formed(const MessageEntry& entry) {
  if (entry.kind == Kind::Atomic) return (entry.bytes == 4 || entry.bytes == 8) && !entry.strided;
  if (entry.kind == Kind::Indexed) return entry.bytes && !entry.strided;
  return (entry.kind == Kind::Write || entry.kind == Kind::Read) && entry.bytes;
}

Update read_update(const char* at) {
  Update update;
  std::memcpy(&update, at, sizeof update);
  // Any other byte would not be a valid bool.
  update.adds = at[offsetof(Update, adds)] != 0;
  update.typed = at[offsetof(Update, typed)] != 0;
  return update;
}

}  // namespace

char* write_entry(char* at, const Request& request, u64 offset, u32 bytes) {
  const bool fence = request.fence && !offset;
  const bool strided = is_strided(request, bytes);
  const bool indexed = request.kind == Kind::Indexed;
  const u64 address = request.remote.address + (indexed ? 0 : request.strides.offset(offset));
  const MessageEntry entry{address, request.remote.key, bytes, request.kind, fence, strided};
  std::memcpy(at, &entry, sizeof entry);
  if (strided) std::memcpy(at + sizeof entry, &request.strides, sizeof(Strides));
  if (request.kind == Kind::Atomic) std::memcpy(at + sizeof entry, &request.update, sizeof(Update));
  if (indexed) std::memcpy(at + sizeof entry, &request.list, sizeof(ListFormat));
  return at + entry_bytes(strided) + (indexed ? sizeof(ListFormat) : 0);
}

std::optional<Syndrome> MessageHandler::start(WaitContext& waiter, Backend& backend, std::span<char> entries,
                                              std::vector<char>& reply) {
  if (!parse(entries, reply)) return Syndrome::RemoteInvalidRequest;
  if ((in_flight_ = backend.launch(waiter.health.me(), requests_))) return {};
  return finish(backend.execute(waiter, waiter.health.me(), requests_));
}

std::optional<Syndrome> MessageHandler::advance(WaitContext& waiter) {
  const std::optional<Outcome> outcome = in_flight_->advance(waiter);
  return outcome ? std::optional(finish(*outcome)) : std::nullopt;
}

bool MessageHandler::parse(std::span<char> entries, std::vector<char>& reply) {
  requests_.clear();
  const u64 start = reply.size();
  u64 end = start;
  while (!entries.empty()) {
    MessageEntry entry;
    if (entries.size() < sizeof entry) return false;
    std::memcpy(&entry, entries.data(), sizeof entry);
    const u64 size = request_bytes(entry.kind, entry.bytes, entry.strided);
    if (!well_formed(entry) || size > entries.size()) return false;
    char* rest = entries.data() + entry_bytes(entry.strided);
    Request& request = requests_.emplace_back();
    request.kind = entry.kind;
    request.fence = entry.fence != 0;
    request.bytes = entry.bytes;
    request.remote = {entry.address, entry.key};
    request.local = {rest, nullptr};
    if (entry.kind == Kind::Atomic) request.update = read_update(rest);
    if (entry.strided) std::memcpy(&request.strides, entries.data() + sizeof entry, sizeof(Strides));
    if (!request.update.valid_for(entry.bytes) ||
        (entry.strided && !request.strides.valid_for(entry.bytes))) {
      return false;
    }
    if (entry.kind == Kind::Indexed) {
      std::memcpy(&request.list, rest, sizeof(ListFormat));
      request.local.address += sizeof(ListFormat);
      if (!request.list.valid_for(entry.bytes)) return false;
    }
    if ((end += reply_bytes(request, entry.bytes)) > kMessageBytes) return false;
    entries = entries.subspan(size);
  }

  reply.resize(end);
  char* result = reply.data() + start;
  for (Request& request : requests_) {
    if (request.kind != Kind::Write)
      (request.kind == Kind::Indexed ? request.results : request.local.address) = result;
    result += reply_bytes(request, request.bytes);
  }
  return true;
}

Syndrome MessageHandler::finish(Outcome outcome) {
  for (const Request& request : requests_) {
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
