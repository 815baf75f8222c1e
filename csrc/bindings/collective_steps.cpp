#include "collective_steps.h"

#include "team_lock.h"

namespace pyshmem::core {
namespace {

CollectiveLaunch launch_of(const CollectiveCall& call) {
  CollectiveLaunch args{};
  args.operands = call.operands;
  args.kind = call.kind;
  args.root = call.root;
  args.data_type = call.reducer.data_type;
  args.op = call.reducer.op;
  if (call.kind == Collective::AllToAllV) args.counts = call.counts;
  return args;
}

// The call's stream, and the one that took the team's last collective.
struct TeamStream {
  TeamStream(Runtime& runtime, const Team& team)
      : current(runtime.call_stream()),
        last(runtime.team_streams[team.slot]),
        last_captured(runtime.captured_team_streams[team.slot]),
        stream(Runtime::pointer_of(current)),
        captured(StreamPath::capturing(stream)) {
    const nb::handle earlier = captured ? last_captured : last;
    previous = !earlier || earlier.is(current) ? stream : Runtime::pointer_of(earlier);
  }

  void record() const {
    if (captured) last_captured = current;
    if (!captured || !last) last = current;
  }

  const nb::object current;
  nb::object &last, &last_captured;
  const cuda::Stream stream;
  const bool captured;
  cuda::Stream previous;
};

}  // namespace

void launch_collective(Runtime& runtime, const char* name, Team& team, const Signature& signature,
                       CollectiveLaunch args, CollectiveOptions options) {
  const StreamScope scope;
  const TeamStream turn(runtime, team);
  std::optional<TeamLock> team_lock;
  if (!turn.captured) team_lock.emplace(runtime, name, team, true);
  runtime.job.health.remember(signature);
  args.fingerprint = u32(signature.fingerprint);
  runtime.run(name, [&](WaitContext& waiter) {
    runtime.job.gpu->path.collective(waiter, turn.stream, {team.members, team.slot, turn.previous}, args,
                                     options);
  });
  if (args.stage != Stage::Finish) team.count_launch(turn.captured);
  turn.record();
}

void follow_team(Runtime& runtime, Team& team) {
  const StreamScope scope;
  const TeamStream turn(runtime, team);
  if (turn.stream != turn.previous) {
    runtime.run("a tensor operation", [&](WaitContext& waiter) {
      runtime.job.gpu->path.follow(waiter, turn.stream, turn.previous);
    });
  }
  turn.record();
}

bool meant_for_gpu(const Runtime& runtime, nb::handle target, nb::handle source) {
  return runtime.job.gpu && nb::cast<bool>(callbacks().runs_on_gpu(target, source));
}

void report_bad_call(Runtime& runtime, const char* name, Team& team, nb::handle target, nb::handle source) {
  const std::string description = text(name, "() with a bad argument");
  const CollectiveCall nothing(Collective::Nothing, Signature(description));
  try {
    if (meant_for_gpu(runtime, target, source))
      return launch_collective(runtime, name, team, nothing.signature, launch_of(nothing));
    const TeamLock team_lock(runtime, name, team, false);
    runtime.run(name, [&](WaitContext& waiter) { team.run(waiter, nothing); });
  } catch (const Error& error) {
    if (error.kind != ErrorKind::Mismatch) throw;  // The caller has a better explanation.
  }
}

PreparedCollective prepare_collective(Runtime& runtime, const char* name, Team& team, Collective kind,
                                      const Signature& signature, const CollectiveArguments& given) {
  // Preparing may copy the source, which a submitted command has yet to write.
  if (runtime.backlog && !meant_for_gpu(runtime, given.target, given.source)) runtime.follow_backlog(team);
  try {
    return PreparedCollective(runtime.job, team, name, kind, signature, given);
  } catch (const std::exception&) {
    if (!runtime.job.health.stopped()) report_bad_call(runtime, name, team, given.target, given.source);
    throw;
  }
}

void run_collective(Runtime& runtime, const char* name, Team& team, const PreparedCollective& prepared,
                    bool host_counts, nb::handle in_use) {
  const Operand &target = prepared.target, &source = prepared.source;
  target.note_write();
  if (target.on_gpu) {
    // Symmetric memory is not used again while the GPU is busy. Other memory must be held.
    const auto is_kept = [&](const Operand& operand) {
      return operand.kept_by_torch() || runtime.job.gpu->context.heap->within_own_part(operand.view.data);
    };
    const bool holds = in_use || !is_kept(target) || !is_kept(source);
    launch_collective(runtime, name, team, prepared.call.signature, launch_of(prepared.call),
                      {holds, host_counts});
    if (holds) {
      runtime.keep_alive_for_streams(nb::make_tuple(nb::handle(target.object), nb::handle(source.object),
                                                    in_use ? in_use : nb::handle(Py_None)));
    }
  } else {
    const TeamLock team_lock(runtime, name, team, false);
    runtime.run_on_host(name, runtime.job.context,
                        [&](WaitContext& waiter) { team.run(waiter, prepared.call); });
  }
  prepared.finish();
}

}  // namespace pyshmem::core
