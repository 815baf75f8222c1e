#include "mpi_exit.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <span>

#include "csrc/common/process.h"

namespace pyshmem::core::mpi_exit {
namespace {

void* library;
uintptr_t comm_world;
bool diverted, finalize_requested;

template <class... Arguments>
auto function(const char* name) {
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name));
}

int note_finalize() {
  finalize_requested = true;
  return 0;
}

// Replaces the function's address in the extension's table of imports.
int divert(dl_phdr_info* object, size_t, void* extension) {
  if (object->dlpi_addr != static_cast<link_map*>(extension)->l_addr) return 0;
  for (const ElfW(Phdr) & segment : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
    if (segment.p_type != PT_LOAD || !(segment.p_flags & PF_W)) continue;
    const std::span words(
        reinterpret_cast<int (**)()>((object->dlpi_addr + segment.p_vaddr) & -sizeof(void*)),
        segment.p_filesz / sizeof(void*));
    const auto slot = std::ranges::find(words, function<>("MPI_Finalize"));
    if (slot == words.end()) continue;
    const uintptr_t page_bytes = getpagesize(), page = reinterpret_cast<uintptr_t>(&*slot) & -page_bytes;
    if (mprotect(reinterpret_cast<void*>(page), page_bytes, PROT_READ | PROT_WRITE)) continue;
    *slot = note_finalize;
    diverted = true;
  }
  return 1;
}

}  // namespace

void find_library(const std::string& extension, uintptr_t world) {
  if (library) return;
  comm_world = world;
  library = dlopen(extension.c_str(), RTLD_NOW | RTLD_NOLOAD);
}

bool postpone_finalize() {
  link_map* map;
  if (!diverted && library && function<>("MPI_Finalize") && !dlinfo(library, RTLD_DI_LINKMAP, &map))
    dl_iterate_phdr(divert, map);
  return diverted;
}

void finalize() {
  if (finalize_requested) function<>("MPI_Finalize")();
}

void exit_if_launcher_follows(int status) {
  if (!status || !std::getenv("OMPI_COMM_WORLD_SIZE")) return;
  kill_descendants();  // The launcher does that only for the processes that it ends.
  std::fflush(nullptr);
  std::_Exit(status);
}

void abort(int status) {
  int finalized = 1;
  if (library && function<int*>("MPI_Finalized")) function<int*>("MPI_Finalized")(&finalized);
  if (finalized) return;
  exit_if_launcher_follows(status);
  function<uintptr_t, int>("MPI_Abort")(comm_world, status);
}

}  // namespace pyshmem::core::mpi_exit
