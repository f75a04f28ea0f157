// An NVML with one GPU, compiled against the real header so that the types must agree with it.
#include <nvml.h>
#include <stdio.h>
#include <string.h>

_Static_assert(NVML_ERROR_NOT_SUPPORTED == 3 && NVML_ERROR_NO_PERMISSION == 4 && NVML_ERROR_NOT_FOUND == 6 && NVML_ERROR_INSUFFICIENT_SIZE == 7 &&
                   NVML_ERROR_DRIVER_NOT_LOADED == 9 && NVML_ERROR_GPU_IS_LOST == 15 && NVML_ERROR_LIB_RM_VERSION_MISMATCH == 18,
               "the results of library.go");

static char gpu;

nvmlReturn_t nvmlInit_v2(void) { return NVML_SUCCESS; }
nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device) {
  *device = (nvmlDevice_t)&gpu;
  return strcmp(uuid, "GPU-00010203-0405-0607-0809-0a0b0c0d0eff") ? NVML_ERROR_NOT_FOUND : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
  *memory = (nvmlMemory_t){.total = 80ULL << 30, .free = 1, .used = 60ULL << 30};
  return device == (nvmlDevice_t)&gpu ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlSystemGetProcessName(unsigned int pid, char *name, unsigned int length) {
  snprintf(name, length, "worker %u", pid);
  return NVML_SUCCESS;
}

static nvmlReturn_t list(unsigned int first, unsigned int count, unsigned int *room, nvmlProcessInfo_t *infos) {
  int fits = *room >= count;
  for (unsigned int i = 0; fits && i < count; i++) infos[i] = (nvmlProcessInfo_t){first + i, (first + i + 0ULL) << 30, -1, -1};
  *room = count;
  return fits ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned int *room, nvmlProcessInfo_t *infos) { return list(1, 100, room, infos); }
nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses_v3(nvmlDevice_t device, unsigned int *room, nvmlProcessInfo_t *infos) { return list(101, 1, room, infos); }
nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses_v3(nvmlDevice_t device, unsigned int *room, nvmlProcessInfo_t *infos) { return list(0, 0, room, infos); }
