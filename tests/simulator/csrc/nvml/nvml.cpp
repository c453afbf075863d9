// A stand-in for libnvidia-ml.so.1, which the real pynvml loads. CUDASIM_NVML names the node.
//
// UUIDs and bus ids are those of the simulated runtime. There is no lookup by index, since NVML's
// indices are not CUDA's. Calls that are missing here give FunctionNotFound, as on an old driver.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

namespace {

enum Result {
  kSuccess = 0,
  kUninitialized = 1,
  kInvalidArgument = 2,
  kNotSupported = 3,
  kNoPermission = 4,
  kNotFound = 6,
  kDriverNotLoaded = 9,
  kVersionMismatch = 18,
  kUnknown = 999,
};

struct PciInfo {
  char legacy_bus_id[16];
  unsigned domain, bus, device, device_id, subsystem_id;
  char bus_id[32];
};

struct FieldValue {
  uint32_t field, scope;
  int64_t timestamp, latency;
  unsigned type, result;
  uint64_t value;
};

constexpr unsigned kLinkStateField = 165;
constexpr unsigned kLinkAsleep = 2;
constexpr int kSwitch = -1;
constexpr int kDown = -2;

struct Gpu {
  int number;
  unsigned generation, max_generation, width, max_width;
  int numa_node;
  std::vector<int> nvlinks = {};  // each one's far end: a GPU's number, kSwitch or kDown
};

struct Node {
  std::vector<Gpu> gpus = {};
  Result start = kSuccess;
  unsigned nvlink_version = 0;
  bool is_hopper = false;  // gives a link's state only as a field
  bool is_old = false;     // cannot say what kind of device a link ends at
  bool is_wsl = false;
  bool is_mig = false;  // knows no GPU by the UUID that CUDA gives
  bool is_restricted = false;
};

std::vector<Gpu> switched_gpus(size_t links) {
  std::vector<Gpu> gpus;
  for (int number = 0; number < 8; ++number) {
    gpus.push_back({number, 5, 5, 16, 16, number / 4, std::vector(links, kSwitch)});
  }
  gpus[7].nvlinks[0] = kDown;
  return gpus;
}

// Both idle at the first generation, and the second has trained to a quarter of its lanes.
const std::vector<Gpu> kPair = {{0, 1, 4, 16, 16, 0}, {1, 1, 4, 4, 16, 0}};

const std::map<std::string, Node> kNodes = {
    {"nvswitch", {.gpus = switched_gpus(18), .nvlink_version = 6, .is_hopper = true}},
    {"virtual_nvswitch", {.gpus = switched_gpus(12), .nvlink_version = 4, .is_old = true}},
    {"bridged",
     {.gpus = {{0, 4, 4, 16, 16, 0, {1, 1, 1, 1}},
               {1, 4, 4, 16, 16, 0, {0, 0, 0, 0}},
               {2, 4, 4, 16, 16, 1, {kDown, kDown}}},
      .nvlink_version = 4}},
    {"pcie_pair", {.gpus = kPair}},
    {"wsl", {.gpus = kPair, .is_wsl = true}},
    {"mig", {.gpus = kPair, .is_mig = true}},
    {"restricted", {.gpus = kPair, .is_restricted = true}},
    {"empty", {}},
    {"unloaded", {.start = kDriverNotLoaded}},
    {"mismatched", {.start = kVersionMismatch}},
};

const Node* node = nullptr;
int sessions = 0;

constexpr char kUuid[] = "GPU-00000000-0000-0000-0000-0000000000%02x";
constexpr char kBusId[] = "00000000:%02X:00.0";

std::string printed(const char* format, int number) {
  char text[64];
  std::snprintf(text, sizeof text, format, number + 1);
  return text;
}

template <typename Value>
Result give(Value* out, Value value, Result under_wsl = kSuccess) {
  if (sessions == 0) {
    return kUninitialized;
  }
  if (node->is_wsl && under_wsl != kSuccess) {
    return under_wsl;
  }
  *out = value;
  return kSuccess;
}

Result find(const char* format, const char* name, const Gpu** handle) {
  if (sessions == 0) {
    return kUninitialized;
  }
  for (const Gpu& gpu : node->gpus) {
    if (printed(format, gpu.number) == name) {
      return node->is_restricted ? kNoPermission : give(handle, &gpu);
    }
  }
  return kNotFound;
}

Result link_state(const Gpu* gpu, unsigned link, unsigned* is_active) {
  if (link >= gpu->nvlinks.size()) {
    return node->is_wsl ? kUnknown : gpu->nvlinks.empty() ? kNotSupported : kInvalidArgument;
  }
  return give<unsigned>(is_active, gpu->nvlinks[link] != kDown);
}

}  // namespace

extern "C" {

// PyTorch's own count of devices calls this one.
Result nvmlInit() {
  const char* name = std::getenv("CUDASIM_NVML");
  if (!name || !kNodes.contains(name)) {
    return kInvalidArgument;
  }
  node = &kNodes.at(name);
  sessions += node->start == kSuccess;
  return node->start;
}

Result nvmlInitWithFlags(unsigned) { return nvmlInit(); }

Result nvmlShutdown() {
  if (sessions == 0) {
    return kUninitialized;
  }
  --sessions;
  return kSuccess;
}

int cudasim_open_nvml_sessions() { return sessions; }

const char* nvmlErrorString(Result) { return "Simulated error"; }

Result nvmlSystemGetDriverVersion(char* version, unsigned bytes) {
  if (sessions == 0) {
    return kUninitialized;
  }
  std::strncpy(version, "580.00.00", bytes);
  return kSuccess;
}

Result nvmlDeviceGetCount_v2(unsigned* count) {
  return give<unsigned>(count, node ? node->gpus.size() : 0);
}

Result nvmlDeviceGetHandleByUUID(const char* uuid, const Gpu** handle) {
  return sessions > 0 && node->is_mig ? kNotFound : find(kUuid, uuid, handle);
}

// Works only where the UUID fails, so that tests see which of the two found a GPU.
Result nvmlDeviceGetHandleByPciBusId_v2(const char* bus_id, const Gpu** handle) {
  return sessions > 0 && node->is_mig ? find(kBusId, bus_id, handle) : kNoPermission;
}

Result nvmlDeviceGetCurrPcieLinkGeneration(const Gpu* gpu, unsigned* generation) {
  return give(generation, gpu->generation, kUnknown);
}

Result nvmlDeviceGetMaxPcieLinkGeneration(const Gpu* gpu, unsigned* generation) {
  return give(generation, gpu->max_generation);
}

Result nvmlDeviceGetCurrPcieLinkWidth(const Gpu* gpu, unsigned* width) {
  return give(width, gpu->width, kUnknown);
}

Result nvmlDeviceGetMaxPcieLinkWidth(const Gpu* gpu, unsigned* width) {
  return give(width, gpu->max_width, kNotSupported);
}

Result nvmlDeviceGetTopologyCommonAncestor(const Gpu* a, const Gpu* b, unsigned* level) {
  return give(level, a->numa_node == b->numa_node ? 30u : 50u, kNotSupported);
}

Result nvmlDeviceGetMemoryAffinity(const Gpu* gpu, unsigned, uint64_t* nodes, unsigned) {
  return give(nodes, uint64_t{1} << gpu->numa_node, kNotSupported);
}

// NUMA node n has the 64 CPUs from 64 n on.
Result nvmlDeviceGetCpuAffinity(const Gpu* gpu, unsigned, uint64_t* cpus) {
  return give(cpus + gpu->numa_node, ~uint64_t{0}, kNotSupported);
}

Result nvmlDeviceGetNvLinkState(const Gpu* gpu, unsigned link, unsigned* is_active) {
  return node->is_hopper ? kNotSupported : link_state(gpu, link, is_active);
}

Result nvmlDeviceGetFieldValues(const Gpu* gpu, int count, FieldValue* fields) {
  for (FieldValue* field = fields; field < fields + count; ++field) {
    unsigned is_active = 1;  // what a caller that ignores the field's own result would read
    const bool is_known = node->is_hopper && field->field == kLinkStateField;
    field->result = is_known ? link_state(gpu, field->scope, &is_active) : kNotSupported;
    // Every other link is idle, and so asleep.
    field->value = is_active && field->scope % 2 == 1 ? kLinkAsleep : is_active;
  }
  return kSuccess;
}

Result nvmlDeviceGetNvLinkVersion(const Gpu*, unsigned, unsigned* version) {
  return give(version, node->nvlink_version);
}

Result nvmlDeviceGetNvLinkRemoteDeviceType(const Gpu* gpu, unsigned link, unsigned* type) {
  return node->is_old ? kNotSupported : give(type, gpu->nvlinks.at(link) == kSwitch ? 2u : 0u);
}

Result nvmlDeviceGetNvLinkRemotePciInfo_v2(const Gpu* gpu, unsigned link, PciInfo* info) {
  const int far_end = gpu->nvlinks.at(link);
  *info = {};
  info->bus = far_end + 1;
  std::strcpy(info->bus_id,
              far_end == kSwitch ? "FFFFFFFF:FF:FF.0" : printed(kBusId, far_end).c_str());
  return kSuccess;
}

}  // extern "C"
