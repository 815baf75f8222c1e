// The MPI calls that are still needed once Python has ended.
//
// mpi4py finalizes MPI as Python ends, which waits for all processes. That never ends in a forked child, in a
// job that has failed, or in a PE that has yet to report its exit status. Once mpi4py has been imported it
// has no setting against that, so its call is diverted.
#pragma once

#include <cstdint>
#include <string>

namespace pyshmem::core::mpi_exit {

// Takes the file of mpi4py's extension, and MPI_COMM_WORLD. The other calls need it to reach MPI.
void find_library(const std::string& extension, uintptr_t world);
// Returns whether the call could be diverted.
bool postpone_finalize();
// Makes that call, if mpi4py has asked for it.
void finalize();
// Ends this process if that is enough to end the job. Open MPI's launcher ends all processes when one fails,
// and may hang for good after an MPI_Abort on another host.
void exit_if_launcher_follows(int status);
// Makes the launcher end all processes. Returns if MPI is not running.
void abort(int status);

}  // namespace pyshmem::core::mpi_exit
