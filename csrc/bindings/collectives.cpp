// The collective calls.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "call_alias.h"
#include "collective_steps.h"
#include "fastcall.h"
#include "handles.h"
#include "team_lock.h"

namespace pyshmem::core {
namespace {

// `operands` are the addresses and sizes of dense arrays, which `layout` describes.
void agree_on_stream(nb::handle team, const std::string& description, Stage stage,
                     const std::vector<std::pair<u64, u64>>& operands, u64 layout) {
  const CurrentRuntime runtime = CurrentRuntime::healthy();
  CollectiveLaunch args{};
  args.stage = stage;
  Replicas& replicas = args.replicas;
  replicas.layout = layout;
  for (size_t i = 0; i < std::min(operands.size(), std::size(replicas.operands)); ++i)
    replicas.operands[i] = {reinterpret_cast<const u16*>(operands[i].first),
                            operands[i].second / sizeof(u16)};
  runtime->job.health.activity().set_dynamic_name(description.c_str());
  launch_collective(*runtime, description.c_str(), *find_team(team.ptr()), Signature(description), args);
}

// A TeamLock for a call that is written in Python.
struct PythonTeamLock {
  PythonTeamLock(const char* name, nb::handle team, bool on_gpu)
      : team_lock(std::in_place, *runtime, name, *find_team(team.ptr()), on_gpu) {}

  const CurrentRuntime runtime = CurrentRuntime::healthy();
  std::optional<TeamLock> team_lock;
};

// Reports a call whose team could not be parsed. It uses any team among the arguments, or else the world.
[[gnu::cold]] void report_unparsed_call(const char* name, const FastcallArgs& args) {
  const CurrentRuntime runtime = CurrentRuntime::healthy();
  const std::span values(args.values,
                         args.positional + (args.keywords ? PyTuple_GET_SIZE(args.keywords) : 0));
  const nb::handle type = callbacks().team_type;
  const auto team =
      std::ranges::find_if(values, [&](PyObject* value) { return nb::isinstance(value, type); });
  const auto operand = [&](size_t i) { return nb::handle(i < values.size() ? values[i] : Py_None); };
  report_bad_call(*runtime, name, *choose_team(runtime->job, team == values.end() ? nullptr : *team),
                  operand(0), operand(1));
}

// Parses a collective's arguments and finds its team. A failure is reported to the other PEs.
template <class Parse>
std::pair<CollectiveArguments, HandleArgument<Team>> parse_collective(Job& job, const char* name,
                                                                      const FastcallArgs& args, Parse parse) {
  try {
    const CollectiveArguments given = parse();
    return {std::piecewise_construct, std::tie(given),
            std::forward_as_tuple(job.world, given.team, find_team)};
  } catch (const Error& error) {
    if (error.kind == ErrorKind::Type) report_unparsed_call(name, args);
    throw;
  }
}

template <class Parse>
nb::object collective(const char* name, Collective kind, const Signature& signature, const FastcallArgs& args,
                      Parse parse) {
  const CurrentRuntime runtime = CurrentRuntime::healthy();
  const auto parsed = parse_collective(runtime->job, name, args, parse);
  name = CallAlias::name_for(name, runtime->job.health.activity());
  Team& team = *parsed.second;
  run_collective(*runtime, name, team,
                 prepare_collective(*runtime, name, team, kind, signature, parsed.first));
  return nb::none();
}

enum class ExtraArgument { Nothing, Root, Op };

// The one description of a call. Its binding, its check, the checker and command buffers all read this.
struct Variant {
  const char* name;
  const char* family;  // Calls of one family are the same call to the other PEs.
  Collective kind;
  ExtraArgument extra_argument;
  Reduce op;
  const char* doc;
};

constexpr Variant reduction(const char* name, Reduce op, const char* doc) {
  return {name, "reduce", Collective::Reduce, ExtraArgument::Nothing, op, doc};
}

constexpr Variant kVariants[] = {
    {"broadcast",
     "broadcast",
     Collective::Broadcast,
     ExtraArgument::Root,
     {},
     "Copies rank `root`'s source to every target, its own too."},
    {"collect",
     "collect",
     Collective::Collect,
     ExtraArgument::Nothing,
     {},
     "Joins the sources, of any lengths, in rank order in every target."},
    {"fcollect",
     "fcollect",
     Collective::FCollect,
     ExtraArgument::Nothing,
     {},
     "Joins the sources, of one length, in rank order in every target."},
    {"alltoall",
     "alltoall",
     Collective::AllToAll,
     ExtraArgument::Nothing,
     {},
     "Sends block j of rank i's source to block i of rank j's target."},
    {"reduce", "reduce", Collective::Reduce, ExtraArgument::Op, Reduce::Sum,
     "Combines the sources elementwise into every target, with the same bits on every PE.\n\n"
     "`op` is 'sum', 'avg', 'prod', 'min', 'max', 'and', 'or' or 'xor'. An element's bits depend only on "
     "the\n"
     "members' values for it and on their ranks."},
    {"reduce_scatter", "reduce_scatter", Collective::ReduceScatter, ExtraArgument::Op, Reduce::Sum,
     "Combines the sources elementwise by `op`, and gives block i of the result to rank i's target.\n\n"
     "`op` is 'sum', 'avg', 'prod', 'min', 'max', 'and', 'or' or 'xor'."},
    reduction("sum_reduce", Reduce::Sum, "Gives every target the elementwise sum of the sources."),
    reduction("prod_reduce", Reduce::Prod, "Gives every target the elementwise product of the sources."),
    reduction("min_reduce", Reduce::Min,
              "Gives every target the elementwise minimum of the sources. NaN wins."),
    reduction("max_reduce", Reduce::Max,
              "Gives every target the elementwise maximum of the sources. NaN wins."),
    reduction("and_reduce", Reduce::And, "Gives every target the elementwise bitwise AND of the sources."),
    reduction("or_reduce", Reduce::Or, "Gives every target the elementwise bitwise OR of the sources."),
    reduction("xor_reduce", Reduce::Xor, "Gives every target the elementwise bitwise XOR of the sources."),
    {"sum_inscan", "sum_inscan", Collective::InclusiveScan, ExtraArgument::Nothing, Reduce::Sum,
     "Gives rank i's target the elementwise sum of the sources of ranks 0 to i."},
    {"sum_exscan", "sum_exscan", Collective::ExclusiveScan, ExtraArgument::Nothing, Reduce::Sum,
     "Gives rank i's target the elementwise sum of the sources of the ranks below i. Rank 0 gets zeros."},
};

template <size_t I>
CollectiveArguments parse_variant(const FastcallArgs& args) {
  constexpr const Variant& variant = kVariants[I];
  const char* const name = variant.name;
  if constexpr (variant.extra_argument == ExtraArgument::Root) {
    const auto [target, source, root, size, team] =
        arguments(name, args, {3, 5}, {"target", "source", "root", "size", "team"});
    return {target, source, size, team, root};
  } else if constexpr (variant.extra_argument == ExtraArgument::Op) {
    const auto [target, source, op, size, team] =
        arguments(name, args, {2, 5}, {"target", "source", "op", "size", "team"});
    return {target, source, size, team, nullptr, op};
  } else {
    const auto [target, source, size, team] =
        arguments(name, args, {2, 4}, {"target", "source", "size", "team"});
    return {target, source, size, team, nullptr, nullptr, variant.op};
  }
}

template <size_t I>
nb::object collective_call(const FastcallArgs& args) {
  constexpr const Variant& variant = kVariants[I];
  static constexpr Signature kSignature{variant.family};
  return collective(variant.name, variant.kind, kSignature, args, [&] { return parse_variant<I>(args); });
}

template <size_t I>
nb::object collective_check(const FastcallArgs& args) {
  constexpr const Variant& variant = kVariants[I];
  const CurrentRuntime runtime = CurrentRuntime::healthy();
  const CollectiveArguments given = parse_variant<I>(args);
  PreparedCollective(runtime->job, *choose_team(runtime->job, given.team), variant.name, variant.kind,
                     Signature(variant.family), given);
  return nb::none();
}

const char* sized(Collective kind) {
  if (kind == Collective::Collect) return "of this PE's part";
  const CollectiveShape shape = shape_of(kind);
  return shape.block_per_sender || shape.block_per_receiver ? "of one block"
         : shape.rooted                                     ? "to copy"
                                                            : "to combine";
}

template <size_t I>
void define_variant(nb::module_& module) {
  constexpr const char* kMiddle[] = {"", "root, ", "op='sum', "};
  const Variant& variant = kVariants[I];
  const std::string parameters =
      text("target, source, ", kMiddle[int(variant.extra_argument)], "size=None, team=None");
  module.attr("COLLECTIVES")[variant.name] = shape_of(variant.kind);
  nb::module_ checks = checks_of(module);
  define<collective_check<I>>(checks, variant.name, parameters.c_str(), "");
  define<collective_call<I>>(
      module, variant.name, parameters.c_str(),
      text(variant.doc,
           "\n\nCollective. It runs on the target's device; on a GPU, in the current stream's order.\n"
           "`size` counts the elements ",
           sized(variant.kind), "; by default, the source decides."));
}

nb::object sync_team(Runtime& runtime, const char* name, Team& team) {
  static constexpr Signature kSync{"sync()"};
  Signature signature = kSync;
  CallAlias::apply(signature);
  name = CallAlias::name_for(name, runtime.job.health.activity());
  const TeamLock team_lock(runtime, name, team, false);
  runtime.run(name, [&](WaitContext& waiter) { team.agree(waiter, signature); });
  return nb::none();
}

nb::object sync(const FastcallArgs& args) {
  const CurrentRuntime runtime = CurrentRuntime::healthy();
  const auto parse = [&] {
    return CollectiveArguments{nullptr, nullptr, nullptr, arguments("sync", args, {0, 1}, {"team"})[0]};
  };
  return sync_team(*runtime, "sync", *parse_collective(runtime->job, "sync", args, parse).second);
}

nb::object sync_all(const FastcallArgs& args) {
  if (args.positional || args.keywords) throw_error(ErrorKind::Type, "sync_all() takes no arguments");
  const CurrentRuntime runtime = CurrentRuntime::healthy();
  return sync_team(*runtime, "sync_all", runtime->job.world);
}

}  // namespace

void bind_collectives(nb::module_& module) {
  using namespace nb::literals;
  nb::enum_<Stage>(module, "Stage")
      .value("WHOLE", Stage::Whole)
      .value("OFFER", Stage::Offer)
      .value("FINISH", Stage::Finish);
  module.def("agree_on_stream", agree_on_stream, "team"_a, "description"_a, "stage"_a = Stage::Whole,
             "operands"_a = nb::tuple(), "layout"_a = 0);
  module.def("follow_team", [](nb::handle team) {
    const CurrentRuntime runtime;
    follow_team(*runtime, *find_team(team.ptr()));
  });
  module.def("call_as", [](const char* name, const char* description, nb::handle function) {
    const CallAlias alias(name, description);
    function();
  });
  module.def("poison_on_failure", [](u64 address, u64 bytes, u8 filler) {
    CurrentRuntime()->run_on_stream(
        "a tensor operation", [&](WaitContext& waiter, StreamPath& path, cuda::Stream stream) {
          path.poison_on_failure(waiter, stream, reinterpret_cast<char*>(address), bytes, filler);
        });
  });
  nb::class_<PythonTeamLock>(module, "TeamLock")
      .def(nb::init<const char*, nb::handle, bool>())
      .def("end", [](PythonTeamLock& self) { self.team_lock.reset(); });
  nb::class_<CollectiveShape>(module, "CollectiveShape")
      .def_ro("block_per_receiver", &CollectiveShape::block_per_receiver)
      .def_ro("block_per_sender", &CollectiveShape::block_per_sender)
      .def_ro("rooted", &CollectiveShape::rooted);
  module.attr("COLLECTIVES") = nb::dict();
  [&]<size_t... I>(std::index_sequence<I...>) {
    (define_variant<I>(module), ...);
  }(std::make_index_sequence<std::size(kVariants)>());
  define<sync>(module, "sync", "team=None",
               "Waits for all PEs of the team. Unlike barrier_all, it completes nothing.");
  define<sync_all>(module, "sync_all", "", "Waits for all PEs. Unlike barrier_all, it completes nothing.");
  module.def(
      "refuse_collective",
      [](const char* name, nb::handle team, nb::handle target, nb::handle source) {
        const CurrentRuntime runtime = CurrentRuntime::healthy();
        report_bad_call(*runtime, name, *choose_team(runtime->job, team.is_none() ? nullptr : team.ptr()),
                        target, source);
      },
      nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg().none());
}

}  // namespace pyshmem::core
