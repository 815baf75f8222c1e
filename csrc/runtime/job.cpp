#include "job.h"

namespace pyshmem::core {

void Job::leave(WaitContext& waiter, bool permanently) {
  if (messenger) messenger->stop(waiter);  // Its last frames must arrive before the news.
  health.set_pe_state(health.me(), PeState::Leaving);
  world.agree(waiter, kFinalize);
  if (!permanently) return;
  context.path.quiet(waiter);
  health.set_pe_state(health.me(), PeState::Drained);
  if (!transport.networked()) return;
  // A PE that left now could still owe another a reply, or the acknowledgement of its flag.
  watchdog.poll_faster();
  for (int pe = 0; pe < health.pes(); ++pe) {
    waiter.wait(Awaited::Completion, pe, [&] { return health.pe_state(pe) == PeState::Drained; });
  }
}

void Job::close() {
  watchdog.stop();
  if (health.failed()) health.propagate_failure();
  store(&health.own().finished, 1u);
  health.close();
  if (WaitContext waiter("finalize", health); messenger) messenger->stop(waiter);
  if (semaphores) semaphores->await_release();
}

}  // namespace pyshmem::core
