#include "agreement.h"

namespace pyshmem::core {

u64 Agreement::reach(Call& call, const Description& description, u64 votes) {
  Control& own = health_.own();
  if (described_ != description.fingerprint) {
    own.call[description.text.copy(own.call, sizeof own.call - 1)] = 0;
    described_ = description.fingerprint;
  }
  store(&own.epoch, ++epoch_);

  const u64 mine = description.fingerprint >> 16 << 16 | health_.me();
  Consensus all;
  try {
    all = exchange(call, {mine, mine, votes});
  } catch (const std::exception&) {
    // The others have counted this PE in, so it cannot come back and try again.
    health_.fail(ErrorKind::Peer, text("PE ", health_.me(), " was interrupted in ", description.text));
    throw;
  }
  if ((all.lowest ^ all.highest) >> 16) disagree(u16(all.lowest), u16(all.highest));
  return all.votes;
}

// Dissemination: in round r, tell the PE 2^r ahead all that is known, and hear from the one 2^r behind.
// Some PEs are heard of twice, which a minimum, a maximum and an AND do not mind.
Consensus Agreement::exchange(Call& call, Consensus known) {
  const int me = health_.me(), pes = health_.pes();
  Note* note = health_.own().notes[epoch_ & 1];
  for (int hop = 1; hop < pes; hop *= 2, ++note) {
    const int ahead = me + hop - (me + hop < pes ? 0 : pes), behind = me - hop + (me < hop ? pes : 0);
    path_.put_inline(call, &note->consensus, known, ahead);
    path_.signal(call, &note->epoch, Signal::Set, epoch_, ahead, 0);
    path_.assist(call);
    call.wait(Awaited::Collective, behind, [&] { return load(&note->epoch) == epoch_; });
    const Consensus& heard = note->consensus;
    known = {std::min(known.lowest, heard.lowest), std::max(known.highest, heard.highest),
             known.votes & heard.votes};
  }
  return known;
}

void Agreement::disagree(int one, int other) {
  if (one > other) std::swap(one, other);
  for (const auto& [leaver, stayer] : {std::pair{one, other}, std::pair{other, one}}) {
    if (health_.control(leaver).call != kFinalize.text) continue;
    health_.fail(ErrorKind::Peer, text("PE ", leaver, " left the job while PE ", stayer, " called ",
                                       health_.control(stayer).call));
  }
  health_.fail(ErrorKind::Mismatch, text("PE ", one, " called ", health_.control(one).call, " while PE ",
                                         other, " called ", health_.control(other).call));
  health_.raise();
}

}  // namespace pyshmem::core
