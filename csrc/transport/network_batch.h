// One batch of requests in progress over a network.
//
// A request goes as a write or a read where the link reaches its target, and otherwise in a message. Local
// memory that the link cannot use passes through a buffer. All go at once, except that whatever must follow
// earlier requests waits for them unless the link keeps that order itself.
#pragma once

#include "network.h"

namespace pyshmem::core {

class NetworkBatch final : public InFlightBatch {
 public:
  NetworkBatch(Network& network, int pe, std::span<Request> requests);
  ~NetworkBatch() override;

  std::optional<Outcome> advance(WaitContext& waiter) override;

  // Handles a work request's completion, with the bytes that it returned. The network is locked.
  void on_completion(WaitContext& waiter, const Network::WorkRequest& wr, Syndrome syndrome,
                     std::span<char> data);

 private:
  using WorkRequest = Network::WorkRequest;
  using Kind = Request::Kind;

  void post_requests(WaitContext& waiter);
  void begin(const Request& request);
  bool overlaps_pending(const Request& request) const;
  bool goes_by_message(const Request& request, const RemoteRegion& remote_region) const;
  bool needs_no_reply(const Request& request) const;
  bool may_follow(bool by_message) const;
  // These take the next piece of the request, and return its size; 0 if it has to wait.
  u32 pack(Request& request);
  u32 pack_list(Request& request);
  u32 transfer(WaitContext& waiter, Request& request, const RemoteRegion& remote_region);
  bool message_reads() const;
  bool open_message();
  bool flush(WaitContext& waiter);
  void send_message(WaitContext& waiter);
  void submit(WaitContext& waiter, WorkRequest& wr);
  bool start_waiting(WaitContext& waiter, bool more_follow);
  void stage(Kind kind, const Request& request, u32 offset, char* buffer, u32 bytes);
  void finish_staging(WaitContext& waiter);
  bool idle() const { return !writes_ && !others_ && !message_; }

  Network& network_;
  const int pe_;
  std::span<Request> requests_;  // up to the first that is refused
  Outcome outcome_;
  u64 failed_at_ = 0;

  size_t next_ = 0;  // the current request...
  u32 offset_ = 0;   // ...and how much of it has gone
  bool begun_ = false;

  u32 writes_ = 0, others_ = 0;   // work requests that have not completed
  size_t oldest_ = 0;             // They carry no request before this one,
  u64 low_ = ~u64{0}, high_ = 0;  // and change no byte outside this range.
  bool ordered_ = false;          // What goes from now on must follow them.
  bool unflushed_ = false;        // It has written to a GPU that needs a flush.

  WorkRequest* message_ = nullptr;  // being filled
  u64 reply_bytes_ = 0;
  std::vector<WorkRequest*> waiting_;  // for the link to take them
  std::vector<Request> staging_;       // copies between buffers and this PE's GPU
};

}  // namespace pyshmem::core
