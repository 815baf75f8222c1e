// The steps that every collective's binding takes, once it has its arguments.
#pragma once

#include "collective_arguments.h"

namespace pyshmem::core {

// Enqueues a collective on the call's stream. `args` lacks its team.
void launch_collective(Runtime& runtime, const char* name, Team& team, const Signature& signature,
                       CollectiveLaunch args, CollectiveOptions options = {});

// Makes the call's stream the team's, once it has waited for all that is on the team's last one.
void follow_team(Runtime& runtime, Team& team);

// Whether a call with these operands was meant for the GPU, even if they are invalid.
bool meant_for_gpu(const Runtime& runtime, nb::handle target, nb::handle source);

// Tells the other members, who are in the call or about to enter it, that this PE will not make it. If none
// will, the job goes on.
void report_bad_call(Runtime& runtime, const char* name, Team& team, nb::handle target, nb::handle source);

// Checks and prepares the operands. The other members learn if that fails.
PreparedCollective prepare_collective(Runtime& runtime, const char* name, Team& team, Collective kind,
                                      const Signature& signature, const CollectiveArguments& given);

// Runs the call where its target is. On the GPU, `in_use` is kept alive for as long as the operands are.
void run_collective(Runtime& runtime, const char* name, Team& team, const PreparedCollective& prepared,
                    bool host_counts = false, nb::handle in_use = {});

}  // namespace pyshmem::core
