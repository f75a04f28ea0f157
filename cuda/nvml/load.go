//go:build linux && (amd64 || arm64)

package nvml

import "github.com/ebitengine/purego"

// load looks NVML's functions up at run time. Linking them would leave libgpumem.so with symbols
// that a machine without NVML cannot bind. The library is never unloaded.
func load(path string) (*library, error) {
	handle, err := purego.Dlopen(path, purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return nil, err
	}
	l := new(library)
	for name, function := range map[string]any{
		"nvmlInit_v2": &l.start, "nvmlShutdown": &l.shutdown, "nvmlDeviceGetHandleByUUID": &l.find,
		"nvmlDeviceGetMemoryInfo": &l.memory, "nvmlSystemGetProcessName": &l.name,
		"nvmlDeviceGetComputeRunningProcesses_v3":    &l.computing,
		"nvmlDeviceGetGraphicsRunningProcesses_v3":   &l.drawing,
		"nvmlDeviceGetMPSComputeRunningProcesses_v3": &l.mpsClients,
	} {
		address, err := purego.Dlsym(handle, name)
		if err != nil {
			return nil, err
		}
		purego.RegisterFunc(function, address)
	}
	return l, nil
}
