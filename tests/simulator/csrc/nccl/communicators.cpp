// Creating, describing and destroying communicators.
#include <atomic>
#include <cstdio>
#include <map>
#include <set>
#include <string>

#include "machine/machine.h"
#include "nccl/call.h"

namespace cudasim::nccl {
namespace {

// A clique whose ranks join one at a time, by its unique id.
struct Rendezvous {
  std::shared_ptr<Clique> clique;
  std::set<int> devices;
};

std::shared_ptr<Clique> new_clique(Machine& machine, int size) {
  ++machine.activity.nccl_inits;
  return std::make_shared<Clique>(size);
}

ncclComm* new_rank(Machine& machine, const std::shared_ptr<Clique>& clique, int rank, int device) {
  machine.activity.note_device(device);
  ++machine.live_communicators;
  return new ncclComm{clique, rank, device};
}

ncclResult_t start(Machine& machine) {
  Faults& faults = machine.faults;
  faults.changed.wait(machine.mutex, [&] { return !faults.has(Fault::kNcclInitStall); });
  return faults.has(Fault::kNcclInitError) ? ncclSystemError : ncclSuccess;
}

}  // namespace

bool has_fault(const Faults& faults, Fault own, Fault of_peers) {
  return faults.has(own) || (faults.has(of_peers) && !integer_setting("NCCL_P2P_DISABLE", 0));
}

extern "C" {

ncclResult_t ncclCommInitAll(ncclComm_t* comms, int count, const int* devices) {
  if (count < 0) {
    return ncclInvalidArgument;
  }
  LockedMachine machine;
  const auto device_of = [&](int rank) { return devices ? devices[rank] : rank; };
  for (int rank = 0; rank < count; ++rank) {
    if (device_of(rank) < 0 || device_of(rank) >= machine->device_count) {
      return ncclInvalidArgument;
    }
  }
  if (devices && std::set(devices, devices + count).size() != size_t(count)) {
    return refuse("duplicate device");
  }
  if (const ncclResult_t result = start(*machine); result != ncclSuccess) {
    return result;
  }
  const auto clique = new_clique(*machine, count);
  for (int rank = 0; rank < count; ++rank) {
    comms[rank] = new_rank(*machine, clique, rank, device_of(rank));
  }
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static std::atomic<int> last_id = 0;
  *id = {};
  std::snprintf(id->internal, sizeof id->internal, "%d", ++last_id);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int count, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  static std::map<std::string, Rendezvous> rendezvous_by_id;
  LockedMachine machine;
  auto& [clique, devices] = rendezvous_by_id[id.internal];
  if (!devices.insert(current_device).second) {
    return refuse("duplicate device");
  }
  if (!clique) {
    clique = new_clique(*machine, count);
  }
  *comm = new_rank(*machine, clique, rank, current_device);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int count, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(comm, count, id, rank, nullptr);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  LockedMachine machine;
  if (comm && !comm->is_destroyed) {
    --machine->live_communicators;
    comm->is_destroyed = true;  // never freed, so that a later use can be refused
  }
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) { return ncclCommDestroy(comm); }

ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  *count = comm->clique->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  *device = comm->device;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  *error = LockedMachine()->faults.has(Fault::kNcclAsyncError) ? ncclSystemError : ncclSuccess;
  return ncclSuccess;
}

}  // extern "C"
}  // namespace cudasim::nccl
