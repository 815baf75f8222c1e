"""Subgroups. This file comes first, so that a subgroup is the first to use the GPU."""

import datetime

import pytest
import torch
import torch.distributed as dist

from tests.jobs.pytorch.helpers import same, values


def test_a_subgroup_while_the_other_ranks_do_nothing(device, me, n):
    members = [0, n - 1]
    group = dist.new_group(members)
    if me in members:
        dist.all_reduce(x := values(me, 1000, device), group=group)
        same(x, values(0, 1000, device) + values(n - 1, 1000, device))
        assert dist.get_backend(group) == "pyshmem"
    dist.destroy_process_group(group)


def test_only_the_members_make_a_group(device, me, n):
    if me:
        group = dist.new_group(range(1, n), use_local_synchronization=True)
        dist.broadcast(x := values(me, 5, device), n - 1, group)
        same(x, values(n - 1, 5, device))
        dist.destroy_process_group(group)


def test_hundreds_of_groups_at_once(device, me, n):
    lists = [[rank for rank in range(n) if rank != i % (n + 1)] for i in range(300)]
    groups = [dist.new_group(ranks) for ranks in lists]
    x = torch.full((len(groups), 50), float(me), device=device)
    for row, ranks, group in zip(x, lists, groups, strict=True):
        if me in ranks:
            dist.all_reduce(row, group=group)
    assert x[:, -1].tolist() == [sum(ranks) if me in ranks else me for ranks in lists]
    for group in groups:
        dist.destroy_process_group(group)


def test_destroyed_groups_give_their_places_back(device, n):
    x = torch.ones(1, device=device)
    for _ in range(520 if device == "cpu" else 20):
        group = dist.new_group()
        dist.all_reduce(x.fill_(1), group=group)
        dist.destroy_process_group(group)
    assert x.item() == n
    with pytest.raises(ValueError, match="has been destroyed"):
        group.allreduce([x])


@pytest.mark.only("cpu")
def test_a_timeout_that_cannot_be_kept_is_announced(device):
    with pytest.warns(UserWarning, match="one timeout for the whole job"):
        dist.destroy_process_group(dist.new_group(timeout=datetime.timedelta(hours=2)))
