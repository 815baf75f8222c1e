"""Gives the compiled core all that it calls in Python."""

from pyshmem import _core
from pyshmem._api import arrays, teams
from pyshmem._base import errors, operands, streams, tensors, torch_interface
from pyshmem._cuda import staging
from pyshmem._cuda.gpu import current_gpu
from pyshmem._failure import open_files, polling


def register() -> None:
    _core.register_callbacks(
        require_array=operands.require_array,
        check_target=operands.check_target,
        as_source=operands.as_source,
        as_bits=operands.as_bits,
        runs_on_gpu=operands.runs_on_gpu,
        is_tensor=tensors.is_tensor,
        note_write=tensors.note_write,
        torch_interface=torch_interface.describe,
        join_streams=streams.join,
        stream_pointer=streams.stream_pointer,
        note_wait=streams.note_wait,
        dense_copy=staging.dense_copy,
        copy_beside=staging.copy_beside,
        assign=staging.assign,
        assign_bits=staging.assign_bits,
        staged_get=staging.staged_get,
        start_gpu=current_gpu,
        reclaim_heaps=arrays.reclaim_heaps,
        flush_files=open_files.flush_all,
        close_files=open_files.close_all,
        main_thread_waits=polling.main_thread_waits,
        team_type=teams.Team,
        index_error=errors.IndexValueError,
        timeout_error=errors.TimeoutError,
        mismatch_error=errors.MismatchError,
        peer_error=errors.PeerError,
        transport_error=errors.TransportError,
        kernel_error=errors.KernelError,
    )
