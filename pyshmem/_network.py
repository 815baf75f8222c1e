"""Chooses the transport that crosses a network, and opens it."""

from . import _core, _nics
from ._bootstrap import World
from ._errors import TransportError
from ._hello import Cast
from ._relay import Relay


def start(world: World, cast: Cast, runtime: _core.Runtime, relay: Relay) -> str | None:
    """Collective. Returns its name, or None if the job needs none."""
    settings = cast.settings
    if settings.transport in ("direct", "loopback"):
        return None
    name, routes = settings.transport, [""] * world.n
    if name == "auto":
        name = "verbs" if all(world.gather(_has_rdma)) else "fabric"
    if name == "fabric":
        routes = world.gather(relay.interface)

    def open_link() -> bytes:
        if name == "fabric":
            return runtime.open_fabric(
                cast.secret, settings.provider, cast.interface, routes[cast.neighbours[0]]
            )
        nic = _nics.choose(
            cast.neighbours.index(world.me), mlx5=name == "mlx5", launcher_chose=cast.launcher_chose
        )
        if name == "verbs":
            return runtime.open_verbs(cast.secret, nic.nic, nic.port, nic.gid_index, nic.mtu)
        return runtime.open_mlx5(cast.secret, nic.nic, nic.port, nic.gid_index, nic.mtu, settings.doorbell)

    try:
        cards = world.gather(open_link)
    except (TransportError, MemoryError) as error:
        raise type(error)(f"the {name!r} transport cannot start: {error}") from None
    carried = [pe for pe in range(world.n) if not (cast.direct and pe in cast.neighbours)]
    world.gather(lambda: runtime.meet(cards, carried))
    return name


def _has_rdma() -> bool:
    try:
        return any(port["active"] for port in _core.verbs_ports())
    except TransportError:
        return False
